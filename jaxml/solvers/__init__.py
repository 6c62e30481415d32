"""Solvers. All minimise the same objective, the negative log-posterior."""

from jaxml._core.contracts import Solver
from jaxml.solvers._descent import descent
from jaxml.solvers._lbfgs import lbfgs
from jaxml.solvers._newton import newton

__all__ = ["descent", "lbfgs", "newton"]


def default_solver(parameters: int) -> Solver:
    """Newton's method while a Hessian is cheap, and L-BFGS beyond that."""
    return newton() if parameters <= 100 else lbfgs()
