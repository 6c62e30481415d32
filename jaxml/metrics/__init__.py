"""Scores of `(prediction, target)` over many rows.

Every metric takes `weight=`, one value per row that is not negative. An integer weight equals
repeating the row, and a zero weight equals deleting it, whatever it holds. A metric that is
undefined for the data is NaN, unless the caller picks a value with `undefined=`.

`average=` says how classes are scored. `"binary"` scores the last of two. The others take each
class against the rest: None returns them all, `"macro"` is their mean, `"weighted"` weighs them by
their true rows, and `"micro"` pools their counts or scores.

Classes are the sorted labels, and the last is the positive one. `classes=` gives them in another
order, or gives their number when the labels are indices. Traced labels cannot be inspected, so
they are taken to be 0 and 1 by a binary metric, and other metrics that count classes need
`classes=`. A bad concrete value raises; a bad traced value makes the metric NaN.
"""

from jaxml.metrics._calibration import calibration_error, calibration_slope
from jaxml.metrics._classification import (
    accuracy,
    balanced_accuracy,
    confusion_matrix,
    f1,
    false_positive_rate,
    fbeta,
    matthews,
    precision,
    recall,
    specificity,
)
from jaxml.metrics._clustering import adjusted_rand, normalized_mutual_information, silhouette
from jaxml.metrics._probabilistic import brier, log_loss
from jaxml.metrics._ranking import (
    PrecisionRecallCurve,
    RocCurve,
    average_precision,
    precision_recall_curve,
    roc_auc,
    roc_curve,
)
from jaxml.metrics._regression import deviance, mae, mse, pinball, r2, rmse
from jaxml.metrics._survival import concordance

__all__ = [
    "PrecisionRecallCurve",
    "RocCurve",
    "accuracy",
    "adjusted_rand",
    "average_precision",
    "balanced_accuracy",
    "brier",
    "calibration_error",
    "calibration_slope",
    "concordance",
    "confusion_matrix",
    "deviance",
    "f1",
    "false_positive_rate",
    "fbeta",
    "log_loss",
    "mae",
    "matthews",
    "mse",
    "normalized_mutual_information",
    "pinball",
    "precision",
    "precision_recall_curve",
    "r2",
    "recall",
    "rmse",
    "roc_auc",
    "roc_curve",
    "silhouette",
    "specificity",
]
