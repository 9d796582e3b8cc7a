"""What the evaluating worker does."""

import json
from pkgutil import resolve_name

import torch

from cluster.errors import Failure
from cluster.worker import Worker
from stages.evaluate import TASKS
from stages.evaluate.stage import Evaluate
from stages.evaluate.trial import Trial
from stages.events import Artifact
from stages.hashing import digest
from stages.images.sheet import SHEET_SAMPLES
from stages.model_source import ModelPlace, load_from
from stages.models.devices import device_of
from stages.models.method import Captions
from stages.output import Output
from stages.shards.dataset import Dataset


@torch.inference_mode()
def evaluate(worker: Worker, settings: Evaluate, place: ModelPlace, dataset: Dataset) -> Output:
    if not len(dataset):
        raise Failure(f"{settings.from_} has no samples; give that split a larger share.")
    device = device_of(worker)
    model = load_from(place).to(device)
    trial = Trial(settings, model, dataset, device, worker.send)
    metrics: dict[str, float] = {}
    for task in settings.tasks or ["zero_shot" if trial.rows[0].classes else "retrieval"]:
        scores = resolve_name(TASKS[task].implementation)(trial)
        metrics |= {f"{task}/{name}": value for name, value in scores.items()}
    if isinstance(model, Captions):
        _log_sample_captions(trial, model)
    return Output(digest=digest(metrics), metrics=metrics | {"samples": len(dataset)})


def _log_sample_captions(trial: Trial, model: Captions) -> None:
    rows = trial.rows[:SHEET_SAMPLES]
    pairs = list(zip(rows, model.caption(trial.images(rows)), strict=True))
    trial.show("captions.png", rows, [[caption, f"given: {row.text}"] for row, caption in pairs])
    table = [{"source": row.source, "caption": text, "given": row.text} for row, text in pairs]
    trial.log(Artifact("captions.json", json.dumps(table, indent=1, ensure_ascii=False).encode()))
