"""A progress bar that nested pieces of work share."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator

from jaxml._programs import transforming

_DELAY = 2.0

# Reports that a fraction of the current piece of work is done.
_report: contextvars.ContextVar[Callable[[float], None] | None] = contextvars.ContextVar(
    "report", default=None
)


@contextlib.contextmanager
def _reporting(report: Callable[[float], None] | None) -> Iterator[None]:
    token = _report.set(report)
    try:
        yield
    finally:
        _report.reset(token)


@contextlib.contextmanager
def bar(wanted: bool | None) -> Iterator[None]:
    """Shows a bar: always, never, or by default on a long run at a terminal or in a notebook."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if transforming() or not (watched if wanted is None else wanted) or _report.get():
        yield
        return
    from tqdm import tqdm

    layout = "jaxml {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with (
        tqdm(
            total=1000, delay=0 if wanted else _DELAY, leave=bool(wanted), bar_format=layout
        ) as shown,
        _reporting(lambda done: shown.update(round(1000 * done) - shown.n)),
    ):
        yield


def silenced() -> contextlib.AbstractContextManager[None]:
    """For work that repeats an unknown number of times."""
    return _reporting(None)


def report(done: float) -> None:
    """Says what fraction of the current piece of work is done."""
    if (outer := _report.get()) is not None:
        outer(done)


@contextlib.contextmanager
def part(index: int, count: int) -> Iterator[None]:
    """Makes one of `count` equal parts the current piece of work."""
    outer = _report.get()
    with _reporting(outer and (lambda done: outer((index + done) / count))):
        yield
        report(1)
