"""What a training step says of itself, at its start and at its end."""

from collections.abc import Iterable

import torch
from torch import nn

from stages.events import Log, Metrics, Note
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Position
from stages.pretrain.trainer import Trainer


def announce(
    log: Log, trainer: Trainer, loader: Loader, dtype: torch.dtype, position: Position
) -> None:
    team, precision = trainer.team, str(dtype).removeprefix("torch.")
    model = f"{_parameters(trainer.model) / 1e6:,.1f}M parameters, {loader.image_size} px"
    place = f"{precision} on {team.size} x {team.device.type}"
    log(Note(f"{model}, batches of {loader.batch_size:,}, {place}"))
    if position.step:
        log(Note(f"resuming from step {position.step:,}"))
    for point in position.history:  # A new run gets the whole curve.
        values = {name: point[name] for name in point.keys() - {"step"}}
        log(Metrics(values, int(point["step"])))


def final_metrics(
    model: nn.Module, loader: Loader, sources: Iterable[str], position: Position
) -> dict[str, float]:
    seen = position.step * loader.batch_size
    metrics = {name: value for name, value in position.history[-1].items() if "loss" in name}
    if position.best_step:
        metrics |= {"best_step": position.best_step, "best_val_loss": position.best_loss}
    for name, count, rows in zip(sources, loader.counts, loader.rows, strict=True):
        metrics[f"epochs/{name}"] = position.step * count / rows
    return metrics | {
        "steps": position.step,
        "samples_seen": seen,
        "training_seconds": position.seconds,
        "seconds_per_step": position.seconds / position.step,
        "mean_samples_per_second": seen / position.seconds,
        "parameters": _parameters(model),
    }


def _parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
