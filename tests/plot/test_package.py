"""What holds for the package as a whole."""

import runpy
import sys

import matplotlib
import pytest
from matplotlib.figure import Figure

from jaxml import conjugate, plot


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="plot extra"):
        runpy.run_path(plot.__file__)


def test_a_given_axes_is_used_and_no_figure_is_opened():
    ax = Figure().subplots()
    assert plot.posterior(conjugate.beta(), [1], ax=ax) is ax
    assert ax.lines and not matplotlib.pyplot.get_fignums()


def test_names_stay_literal_under_other_text_settings(rendered):
    with matplotlib.rc_context({"text.parse_math": False}):
        assert "$p$" in rendered(plot.posterior(conjugate.beta(), [1], name="$p$"))
    with matplotlib.rc_context({"text.usetex": True}):
        ax = plot.posterior(conjugate.beta(), [1], name="a_b $1 & 5%")
    assert ax.get_xlabel() == r"a\_b \$1 \& 5\%"
