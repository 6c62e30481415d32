"""Losses of `(prediction, target)`, one value per example.

Each works on a batch or on a single example. A bad concrete value raises; a bad traced value makes
its example's loss and gradient NaN. An entry that `where=` leaves out has loss and gradient 0,
whatever it holds.
"""

from jaxml.losses._labelled import (
    absolute_error,
    binary_cross_entropy,
    cross_entropy,
    hinge,
    huber,
    kl_divergence,
    mse,
    pinball,
    smooth_labels,
    squared_error,
)
from jaxml.losses._unlabelled import entropy, info_nce, masked_reconstruction, nt_xent, pseudo_label

__all__ = [
    "absolute_error",
    "binary_cross_entropy",
    "cross_entropy",
    "entropy",
    "hinge",
    "huber",
    "info_nce",
    "kl_divergence",
    "masked_reconstruction",
    "mse",
    "nt_xent",
    "pinball",
    "pseudo_label",
    "smooth_labels",
    "squared_error",
]
