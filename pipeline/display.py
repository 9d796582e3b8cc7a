"""Progress on standard error: bars on a terminal, plain lines elsewhere."""

import re
import sys
import textwrap
import time
from collections.abc import Sequence

from pipeline.metrics import headlines
from pipeline.quiet import redact
from pipeline.results import StepResult
from stages.events import Event, Note, Progress

LINE_SECONDS = 10
CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """File names and server replies must not drive the terminal, or show a secret."""
    return CONTROLS.sub("?", redact(text))


def summary(result: StepResult) -> str:
    """The few figures that matter most."""
    metrics = result.metrics
    if result.error:
        return result.error
    if "rejected" in metrics:
        text = f"{metrics['samples']:,} samples, {metrics['rejected']:,} rejected"
        return text + (f", {metrics['processed']:,} new" if metrics.get("processed") else "")
    if "links" in metrics:
        return "{links:,} links from {pages:,} pages".format_map(metrics)
    if "samples_seen" in metrics:
        return "{steps:,} steps, {samples_seen:,} samples, loss {loss:.3f}".format_map(metrics)
    return ", ".join(f"{name} {round(metrics[name], 3):,}" for name in headlines(metrics))


class Display:
    """Plain lines. It writes nothing if it is quiet."""

    def __init__(self, steps: Sequence[str], quiet: bool, prefix: str = "") -> None:
        self.quiet, self._prefix = quiet, printable(prefix)
        self.width = max(map(len, steps))
        self._started = self._last_line = time.monotonic()

    def wait(self, step: str, activity: str) -> None:
        self._started = self._last_line = time.monotonic()

    def start(self, step: str, reason: str) -> None:
        self.line(step, "running", reason)

    def show(self, step: str, event: Event) -> None:
        if isinstance(event, Note):
            self.line(step, "", event.text)
        elif isinstance(event, Progress):
            self._progress(step, event)

    def finish(self, step: str, result: StepResult) -> None:
        took = f" ({time.monotonic() - self._started:.1f} s)" if result.status == "ran" else ""
        self.line(step, result.status, summary(result) + took)

    def warn(self, text: str) -> None:
        if not self.quiet:
            self._write(" " * self.width, "warning", text)

    def close(self) -> None:
        pass

    def _progress(self, step: str, progress: Progress) -> None:
        if time.monotonic() - self._last_line >= LINE_SECONDS:
            self.line(
                step,
                f"{progress.done / progress.total:.0%}" if progress.total else "",
                progress.summary,
            )

    def line(self, step: str, status: str, text: str) -> None:
        self._last_line = time.monotonic()
        if not self.quiet:
            lines = textwrap.indent(printable(text), " " * (self.width + 11)).lstrip()
            self._write(step.ljust(self.width), status, lines)

    def _write(self, name: str, status: str, text: str) -> None:
        # In one write, since a sweep's variants share the stream.
        print(f"{self._prefix}{name}  {status:7}  {text}\n", end="", file=sys.stderr, flush=True)


def open_display(steps: Sequence[str], quiet: bool) -> Display:
    if quiet or not sys.stderr.isatty():
        return Display(steps, quiet)
    from pipeline.bars import Bars

    return Bars(steps)
