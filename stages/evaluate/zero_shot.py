"""Classifies each image as the class whose prompts it is nearest to."""

from collections import Counter

from cluster.errors import Failure
from stages.evaluate.counting import log_confusion
from stages.evaluate.trial import Trial, nearest
from stages.images.sheet import SHEET_SAMPLES
from stages.shards.dataset import Dataset


def zero_shot(trial: Trial) -> dict[str, float]:
    """An image with several labels counts as right if any of them is predicted."""
    classes = _classes(Dataset(trial.dataset.storage, trial.dataset.output))
    if len(classes) < 2:
        raise Failure(f"zero_shot needs at least two classes, and the dataset has {len(classes)}.")
    ensembles = trial.embedder.classes(classes, trial.settings.prompts)
    ranked = [
        [classes[i] for i in best]
        for best in nearest(trial.image_embeddings, ensembles, 5).tolist()
    ]

    answers = list(zip(trial.rows, ranked, strict=True))
    pairs = Counter(
        (best[0] if best[0] in row.classes else row.classes[0], best[0]) for row, best in answers
    )
    images = Counter(name for row, _ in answers for name in row.classes)
    right = Counter(name for row, best in answers if best[0] in row.classes for name in row.classes)
    recalls = {name: right[name] / images[name] for name in sorted(images)}

    log_confusion(trial, "zero_shot", pairs, recalls)
    if wrong := [(row, best[0]) for row, best in answers if best[0] not in row.classes][
        :SHEET_SAMPLES
    ]:
        texts = [[guess, f"true: {', '.join(row.classes)}"] for row, guess in wrong]
        trial.show("zero_shot/mistakes.png", [row for row, _ in wrong], texts)
    return {
        "top1": sum(best[0] in row.classes for row, best in answers) / len(answers),
        "top5": sum(not set(best).isdisjoint(row.classes) for row, best in answers) / len(answers),
        "mean_per_class": sum(recalls.values()) / len(recalls),
    }


def _classes(dataset: Dataset) -> list[str]:
    """Of the whole dataset, so that a split which lacks a class is no easier."""
    parts = dataset.parts(["classes"])
    return sorted(
        {name for part in parts for names in part["classes"].to_pylist() for name in names}
    )
