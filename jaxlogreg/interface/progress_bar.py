"""A progress bar, shown on a terminal once a run has proved long."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_PATIENCE = 2.0  # seconds
_shown: ContextVar["ProgressBar | None"] = ContextVar("shown", default=None)
_report: ContextVar[Callable[[float], None] | None] = ContextVar("report", default=None)


@contextmanager
def showing(description: str, total: float | None = None) -> Iterator["ProgressBar"]:
    """Within a section of another bar, it reports to that section. Elsewhere in that bar's scope it takes it over."""
    if report := _report.get():
        yield ProgressBar(description, total, report)
        return
    if outer := _shown.get():
        outer.restart(description, total)
        yield outer
        return
    progress = ProgressBar(description, total)
    token, timer = _shown.set(progress), threading.Timer(_PATIENCE, progress.start)
    if on_a_terminal := sys.stderr is not None and sys.stderr.isatty():
        timer.start()
    try:
        yield progress
    finally:
        _shown.reset(token)
        if on_a_terminal:
            timer.cancel()
            timer.join()
        progress.stop()


def reach(share: float) -> None:
    """Say how much is done of the `ProgressBar.section` in hand, if there is one."""
    if report := _report.get():
        report(share)


class ProgressBar:
    def __init__(self, description: str, total: float | None, report: Callable[[float], None] | None = None) -> None:
        self._description, self._total, self._done = description, total, 0.0
        self._report = report  # is told the share that is done, in place of showing it
        self._bar: Any = None
        self._lock = threading.Lock()

    @contextmanager
    def section(self, amount: float) -> Iterator[None]:
        """The scope of some work, which may call `reach` as it goes."""
        done = 0.0

        def report(share: float) -> None:
            nonlocal done
            self.advance(amount * max(share - done, 0))
            done = max(share, done)

        token = _report.set(report)
        try:
            yield
        finally:
            _report.reset(token)
        report(1.0)

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            self._refresh()

    def restart(self, description: str, total: float | None) -> None:
        with self._lock:
            self._description, self._total, self._done = description, total, 0
            self._refresh()

    def stop(self) -> None:
        if self._bar:
            self._bar.stop()

    def start(self) -> None:
        from rich import console, progress

        columns = progress.SpinnerColumn(), *progress.Progress.get_default_columns()[:3], progress.TimeElapsedColumn()
        with self._lock:
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._bar.add_task("", total=None)
            self._refresh()
            self._bar.start()

    def _refresh(self) -> None:
        if self._report and self._total:
            self._report(self._done / self._total)
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], description=self._description, total=self._total, completed=self._done
            )
