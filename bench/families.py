"""Claims, survival times and grouped columns: their tasks, and the peers that have those models."""

import numpy as np

from bench.tasks import CrossValidation, Timed, timed

POWER, GROUP_SIZE = 1.5, 5


class Tweedie(CrossValidation):
    def model(self, l2, standardize):
        import jaxml as jm

        return jm.models.glm(jm.families.tweedie(POWER), l2, standardize=standardize)

    def loss(self, rows, coef, intercept):
        mean, y = np.exp(self.x[rows] @ coef.T + intercept), self.y[rows, None]
        low, high = 1 - POWER, 2 - POWER
        return np.sum(y**high / (low * high) - y * mean**low / low + mean**high / high, axis=0)


class Cox(CrossValidation):
    """`y` has columns of times, of which no two are equal, and of events."""

    def loss(self, rows, coef, intercept):
        """What the rows add to the others' negative log partial likelihood."""
        order = np.argsort(-self.y[:, 0])
        z, event = self.x[order].astype(float) @ coef.T, self.y[order, 1]
        whole, rest = (
            event[kept] @ (np.logaddexp.accumulate(z[kept]) - z[kept])
            for kept in (np.s_[:], ~np.isin(order, rows))
        )
        return whole - rest


class GroupLasso(CrossValidation):
    def model(self, strength, standardize):
        import jaxml as jm

        penalty = jm.penalties.group(strength, np.arange(self.x.shape[1]) // GROUP_SIZE)
        return jm.models.linear(penalty=penalty, standardize=standardize)


def by_folds(path, task, tol):
    """Times `path(x, y, penalties per row, tol)` on every fold, in one process per core."""
    from joblib import Parallel, delayed

    def of_fold(train):
        return path(
            np.asfortranarray(task.x[train], float), task.y[train], task.grid / len(train), tol
        )

    paths, seconds = timed(lambda: Parallel(-1)(delayed(of_fold)(rows) for rows, _ in task.pairs()))
    return Timed(task.score(paths), seconds)


def coxnet(x, y, alphas, tol):
    from sksurv.linear_model import CoxnetSurvivalAnalysis
    from sksurv.util import Surv

    model = CoxnetSurvivalAnalysis(l1_ratio=1.0, alphas=alphas, tol=tol)
    coef = model.fit(x, Surv.from_arrays(y[:, 1] > 0, y[:, 0])).coef_.T
    # It ends the path where the fit has stopped changing.
    return np.pad(coef, [(0, len(alphas) - len(coef)), (0, 0)], "edge"), 0


def _warm_path(model, x, y, alphas):
    fits = [
        (model.set_params(alpha=alpha).fit(x, y).coef_.copy(), model.intercept_) for alpha in alphas
    ]
    return tuple(map(np.array, zip(*fits, strict=True)))


def skglm_cox(x, y, alphas, tol):
    from skglm.datafits import Cox
    from skglm.penalties import L1
    from skglm.solvers import ProxNewton

    coef, path, solver = np.zeros(x.shape[1]), [], ProxNewton(tol=tol, fit_intercept=False)
    for alpha in alphas:
        coef = solver.solve(x, y, Cox(), L1(alpha), coef.copy(), x @ coef)[0]
        path.append(coef)
    return np.array(path), 0


def skglm_group_lasso(x, y, alphas, tol):
    from skglm import GroupLasso

    weights = np.full(x.shape[1] // GROUP_SIZE, GROUP_SIZE**0.5)
    model = GroupLasso(GROUP_SIZE, weights=weights, tol=tol, max_iter=1000, warm_start=True)
    return _warm_path(model, x, y, alphas)
