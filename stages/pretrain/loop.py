"""The training loop: plain torch, so that it also runs where Ray and MLflow are absent."""

import math
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cluster.errors import Failure
from stages.events import Log, Metrics, Progress
from stages.pretrain.trainer import Trainer

DECAY_SHARE = 0.7
REPORT_SECONDS = 1.0
METRICS_SECONDS = 10
CURVE_POINTS = 200
REVIEWS = 10
FEWEST_CHECKPOINT_SECONDS = 10.0
CHECKPOINT_TIME_SHARE = 0.02


@dataclass
class Position:
    """How far training has come. With the trainer's tensors, it is all that a resume needs."""

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    best_step: int = 0
    """Where the validation loss was lowest, or 0 before it has been measured."""
    best_loss: float = 0.0


@dataclass(frozen=True)
class Schedule:
    """Warm-up, a plateau, then a linear decline, over a budget of steps or of seconds."""

    lr: float
    warmup: float
    steps: int | None = None
    seconds: float | None = None

    def share_done(self, position: Position) -> float:
        return position.step / self.steps if self.steps else position.seconds / (self.seconds or 0)

    def rate(self, position: Position) -> float:
        done = self.share_done(position)
        if self.warmup >= 1:
            warmed = (position.step + 1) / self.warmup
        else:
            warmed = (done + 1 / (self.steps or 1000)) / self.warmup if self.warmup else 1
        return self.lr * min(1, warmed, (1 - done) / DECAY_SHARE)


@dataclass
class Loop:
    trainer: Trainer
    schedule: Schedule
    batch_size: int
    log: Log
    save: Callable[[Position], None]
    review: Callable[[Position], bool] = lambda position: False
    """Called after each tenth of the budget. It returns whether a checkpoint is wanted."""
    checkpoint_steps: int | None = None
    checkpoint_seconds: float | None = None
    """By default as often as a small share of the time allows."""

    def run(self, batches: Iterator[Sequence[Any]], position: Position) -> None:
        """Trains to the end of the budget, on batches that start at the position's step."""
        window = _Window(position)
        checkpoint_due = position.seconds + (self.checkpoint_seconds or FEWEST_CHECKPOINT_SECONDS)
        started = time.monotonic() - position.seconds
        while (before := self.schedule.share_done(position)) < 1:
            asked = time.monotonic()
            micro_batches = next(batches)
            window.waited += time.monotonic() - asked
            lr = self.schedule.rate(position)
            self.trainer.model.set_progress(before)
            window.figures.append(self.trainer.step(micro_batches, lr))
            position.step += 1
            clock = time.monotonic() - started
            position.seconds, checkpoint_due = self.trainer.team.agree(clock, checkpoint_due)

            done = min(1, self.schedule.share_done(position))
            by_count = self.checkpoint_steps and position.step % self.checkpoint_steps == 0
            saving = by_count or position.seconds >= checkpoint_due
            on_curve = done == 1 or _passes_a_mark(before, done, 1 / CURVE_POINTS)
            if (
                saving
                or on_curve
                or _passes_a_mark(window.seconds, position.seconds, REPORT_SECONDS)
            ):
                self._report(window, position, lr, on_curve)
                window = _Window(position)
            if done == 1 or (on_curve and _passes_a_mark(before, done, 1 / REVIEWS)):
                saving = self.review(position) or saving
            if saving and done < 1:
                checkpoint_due = position.seconds + self._checkpoint(position)

    def _checkpoint(self, position: Position) -> float:
        """Returns the seconds until the next is due."""
        started = time.monotonic()
        self.save(position)
        affordable = (time.monotonic() - started) / CHECKPOINT_TIME_SHARE
        return self.checkpoint_seconds or max(FEWEST_CHECKPOINT_SECONDS, affordable)

    def _report(self, window: "_Window", position: Position, lr: float, on_curve: bool) -> None:
        """Also the only place that waits for the device, and so where a bad loss is noticed."""
        names = list(window.figures[0])
        table = torch.stack([torch.stack(list(step.values())) for step in window.figures]).cpu()
        if not (finite := table.isfinite().all(1)).all():
            step = window.step + int(finite.int().argmin()) + 1
            raise diverged("The loss or its gradient", step)
        seconds = max(position.seconds - window.seconds, 1e-9)
        done = min(1, self.schedule.share_done(position))
        values = dict(zip(names, table.mean(0).tolist(), strict=True)) | {
            "lr": lr,
            "samples_per_second": len(table) * self.batch_size / seconds,
            "data_wait_share": window.waited / seconds,
            "memory_gb": _peak_memory(self.trainer.team.device) / 1e9,
            "minutes_left": position.seconds * (1 - done) / done / 60,
        }
        if on_curve:
            position.history.append({"step": position.step} | values)
        if on_curve or _passes_a_mark(window.seconds, position.seconds, METRICS_SECONDS):
            self.log(Metrics(values, position.step))
        if not _passes_a_mark(window.seconds, position.seconds, REPORT_SECONDS):
            return
        summary = f"step {position.step:,}, loss {values['loss']:.3f}"
        self.log(Progress(done, 1, f"{summary}, {values['samples_per_second']:,.0f} samples/s"))


def diverged(what: str, step: int) -> Failure:
    advice = "Lower lr or lengthen warmup. Any earlier checkpoint is sound, and is kept."
    return Failure(f"{what} is not finite at step {step:,}. {advice}")


def _passes_a_mark(before: float, after: float, spacing: float) -> bool:
    return math.floor(after / spacing + 1e-9) > math.floor(before / spacing + 1e-9)


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


class _Window:
    """The steps since the last report."""

    def __init__(self, start: Position) -> None:
        self.step, self.seconds = start.step, start.seconds
        self.figures: list[dict[str, Tensor]] = []
        self.waited = 0.0
