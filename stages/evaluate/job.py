"""What the evaluating worker does."""

import json
from collections.abc import Mapping
from pkgutil import resolve_name

import torch

from cluster.storage import Stored
from cluster.worker import Worker
from stages.evaluate import TASKS
from stages.evaluate.stage import Evaluate
from stages.evaluate.trial import Trial
from stages.events import Artifact
from stages.hashing import digest
from stages.images.sheet import SHEET_SAMPLES
from stages.model_source import ModelPlace
from stages.models.devices import device_of
from stages.models.files import model_files
from stages.models.method import Captions
from stages.output import Output
from stages.shards.dataset import Dataset, require_samples
from stages.shards.pages import layout_of


@torch.no_grad()
def evaluate(
    worker: Worker,
    settings: Evaluate,
    place: ModelPlace | None,
    datasets: Mapping[str, Dataset],
    folder: str,
) -> Output:
    for name, dataset in datasets.items():
        require_samples(name, dataset)
    trial = Trial(settings, place, datasets, device_of(worker), worker.send)
    metrics: dict[str, float] = {}
    for task in settings.tasks or [_usual_task(trial)]:
        scores = resolve_name(TASKS[task].implementation)(trial)
        metrics |= {f"{task}/{name}": value for name, value in scores.items()}
    if (
        place
        and isinstance(trial.model, Captions)
        and "caption" not in trial.model.config.untrained
    ):
        _log_sample_captions(trial, trial.model)
    files = _save_tuned(trial, folder) if trial.tuned else []
    content = digest([file.sha256 for file in files] or metrics)
    return Output(digest=content, metrics=metrics | {"samples": len(trial.dataset)}, files=files)


def _save_tuned(trial: Trial, folder: str) -> list[Stored]:
    from stages.models.udoc.reader import Reader

    reader = Reader.of(trial.model, trial.tuned, trial.training.output.stored_with)
    saved = model_files("udoc_reader", reader, reader.state_dict())
    return [trial.dataset.storage.write(f"{folder}/{name}", data) for name, data in saved.items()]


def _usual_task(trial: Trial) -> str:
    if trial.settings.truth:
        return "ocr_quality"
    first = trial.rows[0]
    if trial.settings.train:
        annotated = first.layout and layout_of(first.layout)["read_by"] == "annotation"
        return "entity_labelling" if annotated else "document_classification"
    return "zero_shot" if first.classes else "retrieval"


def _log_sample_captions(trial: Trial, model: Captions) -> None:
    rows = trial.rows[:SHEET_SAMPLES]
    pairs = list(zip(rows, model.caption(trial.images(rows)), strict=True))
    trial.show("captions.png", rows, [[caption, f"given: {row.text}"] for row, caption in pairs])
    table = [{"source": row.source, "caption": text, "given": row.text} for row, text in pairs]
    listing = json.dumps(table, indent=1, ensure_ascii=False).encode()
    trial.log(Artifact("captions.json", listing, [row.key for row in rows]))
