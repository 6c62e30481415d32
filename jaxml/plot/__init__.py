"""Pictures of results, drawn with Matplotlib.

Each function draws on the Axes given as `ax=`, or else on a new figure, and returns the Axes. None
changes `rcParams` or shows the figure: save it with `ax.figure.savefig("name.pdf")`. Names and
labels are drawn as they are written, never as mathematics.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        "jaxml.plot needs Matplotlib, which the plot extra installs. Run: pip install matplotlib"
    ) from error

from jaxml.plot._bias_variance import bias_variance
from jaxml.plot._boundary import decision_boundary
from jaxml.plot._calibration import calibration
from jaxml.plot._coefficients import coefficients
from jaxml.plot._confusion import confusion_matrix
from jaxml.plot._curve import curve, curves
from jaxml.plot._descent import descent_path
from jaxml.plot._effect import effect
from jaxml.plot._history import history
from jaxml.plot._path import coefficient_path
from jaxml.plot._posterior import posterior
from jaxml.plot._ranking import precision_recall, roc
from jaxml.plot._residuals import residuals
from jaxml.plot._survival import survival
from jaxml.plot._trace import trace

__all__ = [
    "bias_variance",
    "calibration",
    "coefficient_path",
    "coefficients",
    "confusion_matrix",
    "curve",
    "curves",
    "decision_boundary",
    "descent_path",
    "effect",
    "history",
    "posterior",
    "precision_recall",
    "residuals",
    "roc",
    "survival",
    "trace",
]
