from collections.abc import Sequence

from rich import progress
from rich.console import Console
from rich.text import Text

from pipeline.display import Display
from pipeline.results import StepResult
from stages.events import Progress

COLOURS = {"ran": "green", "cached": "cyan", "failed": "bold red", "warning": "yellow"}


class Bars(Display):
    """The same lines in colour, above a bar for the current step."""

    def __init__(self, steps: Sequence[str]) -> None:
        super().__init__(steps, quiet=False)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(24),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("{task.fields[summary]}", markup=False),
            console=Console(stderr=True, highlight=False),
            transient=True,
            refresh_per_second=4,
        )
        self._task: progress.TaskID | None = None
        self._bar.start()

    def wait(self, step: str, activity: str) -> None:
        super().wait(step, activity)
        self._task = self._bar.add_task(step.ljust(self.width), total=None, summary=activity)

    def start(self, step: str, reason: str) -> None:
        super().start(step, reason)
        if self._task is not None:
            self._bar.update(self._task, summary="starting")

    def finish(self, step: str, result: StepResult) -> None:
        if self._task is not None:
            self._bar.remove_task(self._task)
            self._task = None
        super().finish(step, result)

    def close(self) -> None:
        self._bar.stop()

    def _progress(self, step: str, progress: Progress) -> None:
        if self._task is not None:
            done, total, summary = progress
            self._bar.update(self._task, completed=done, total=total, summary=summary)

    def _write(self, name: str, status: str, text: str) -> None:
        line = Text.assemble(
            (name, "bold"), "  ", (f"{status:7}", COLOURS.get(status, "dim")), "  ", text
        )
        self._bar.console.print(line, soft_wrap=True)
