"""A progress bar, shown on a terminal once a run has proved long."""

import sys
import threading
from types import TracebackType
from typing import Any, Self

_PATIENCE = 2.0  # seconds


class Progress:
    def __init__(self, description: str, total: float | None = None) -> None:
        self._description, self._total, self._done = description, total, 0.0
        self._shown = sys.stderr is not None and sys.stderr.isatty()
        self._bar: Any = None
        self._lock = threading.Lock()
        self._timer = threading.Timer(_PATIENCE, self._start)

    def __enter__(self) -> Self:
        if self._shown:
            self._timer.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._shown:
            self._timer.cancel()
            self._timer.join()
        if self._bar:
            self._bar.stop()

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            self._refresh()

    def restart(self, description: str, total: float | None) -> None:
        with self._lock:
            self._description, self._total, self._done = description, total, 0
            self._refresh()

    def _start(self) -> None:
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
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], description=self._description, total=self._total, completed=self._done
            )
