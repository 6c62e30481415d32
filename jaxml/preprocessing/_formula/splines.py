"""Cubic P-splines, in a basis whose penalty is a ridge on all but a straight line."""

import numpy as np
import scipy

# How far the knots reach beyond the data, as a share of their range.
_MARGIN = 1e-3
# Between two even knots, the four B-splines' coefficients of 1, u, u**2 and u**3, as rows.
_PIECES = np.array([[1, -3, 3, -1], [4, 0, -6, 3], [1, 3, 3, -3], [0, 0, 0, 1]]) / 6


def knots_for(values: np.ndarray, size: int) -> np.ndarray:
    """Evenly spaced ones, for so many B-splines."""
    low, high = values.min() - _MARGIN * np.ptp(values), values.max() + _MARGIN * np.ptp(values)
    return low + (high - low) * np.arange(-3, size + 1) / (size - 3)


def _entries(values: np.ndarray, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of the four B-splines that each value is under, and their heights, `(4, n)`."""
    pieces = len(knots) - 7
    place = (values.astype(float) - knots[3]) * (pieces / (knots[-4] - knots[3]))
    first = place.astype(np.int32).clip(0, pieces - 1)
    u = place - first
    return first, _PIECES @ np.stack([np.ones_like(u), u, u * u, u * u * u])


def basis_for(values: np.ndarray, weight: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The B-splines' coefficients of a line and then of the bends, as columns.

    On these rows they have means of 0 and are orthogonal. The sum of the squared second
    differences of a curve's B-spline coefficients is the sum of its bends' squared coefficients.
    """
    (first, entries), size = _entries(values, knots), len(knots) - 4
    share, (rows, columns) = weight / weight.sum(), np.triu_indices(4)
    gram = np.zeros((size, size))
    for a, b in zip(rows, columns, strict=True):  # A row has four neighbouring entries.
        band = np.bincount(first, share * entries[a] * entries[b], size - 3)
        gram[np.arange(size - 3) + a, np.arange(size - 3) + b] += band
    gram += np.triu(gram, 1).T
    flat = np.vander(np.arange(size), 2, increasing=True)
    flat = flat @ np.linalg.inv(np.linalg.cholesky(flat.T @ gram @ flat)).T
    bends = np.linalg.pinv(np.diff(np.eye(size), 2, axis=0))
    bends -= flat @ (flat.T @ gram @ bends)
    axes = np.linalg.eigh(bends.T @ gram @ bends)[1][:, ::-1]
    bends = bends @ axes
    # Rounding decides the axes' signs.
    return np.column_stack([flat[:, 1], bends * np.where(bends[:1] < 0, -1, 1)])


def evaluated(values: np.ndarray, knots: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The basis at some values. Beyond the knots it goes on in straight lines."""
    first, entries = _entries(within := values.clip(knots[3], knots[-4]), knots)
    places = first[:, None] + np.arange(4, dtype=first.dtype)
    parts = entries.T.ravel(), places.ravel(), np.arange(0, places.size + 1, 4, dtype=first.dtype)
    columns = scipy.sparse.csr_array(parts, shape=(len(values), len(basis))) @ basis
    curves = scipy.interpolate.BSpline(knots, basis, 3)
    beyond = np.flatnonzero(within != values)
    columns[beyond] += (values - within)[beyond, None] * curves(within[beyond], 1)
    return columns
