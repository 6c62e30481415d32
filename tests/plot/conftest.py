import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _leave_matplotlib_as_it_was():
    before = dict(matplotlib.rcParams)
    yield
    pyplot.close("all")
    assert dict(matplotlib.rcParams) == before


@pytest.fixture
def line():
    """Finds the points of the one line whose label starts with some text."""

    def find(ax, label):
        (found,) = [each for each in ax.lines if each.get_label().startswith(label)]
        return found.get_xydata().T

    return find


@pytest.fixture
def rendered(monkeypatch):
    """Draws a figure, and lists the text that reached the renderer as plain text."""

    def draw(ax):
        texts = []

        def record(self, gc, x, y, s, prop, angle, ismath=False, mtext=None):
            texts.extend([] if ismath else [s.strip()])

        monkeypatch.setattr("matplotlib.backends.backend_agg.RendererAgg.draw_text", record)
        ax.figure.set_layout_engine("none")
        ax.figure.canvas.draw()
        return texts

    return draw
