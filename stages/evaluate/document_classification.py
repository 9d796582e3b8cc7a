"""Gives each page the class of its folder."""

from collections import Counter
from collections.abc import Sequence

from cluster.errors import Failure
from stages.evaluate.counting import log_confusion, recalls_of
from stages.evaluate.fine_tuning import Answer, scored_after_fine_tuning
from stages.evaluate.trial import Trial
from stages.images.sheet import SHEET_SAMPLES
from stages.models.udoc.reader import PAGE
from stages.models.udoc.regions import NO_TARGET

TASK = "document_classification"


def document_classification(trial: Trial) -> dict[str, float]:
    parts = trial.training.parts(["classes"])
    taught = [next(iter(own), "") for part in parts for own in part["classes"].to_pylist()]
    names = sorted(set(filter(None, taught)))
    if len(names) < 2 or not any(row.classes for row in trial.rows):
        raise Failure(f"{TASK} needs pages from class folders, two or more of them in `train`.")
    numbers = {name: number for number, name in enumerate(names)}

    def score(answers: list[Answer], names: Sequence[str], pretrained: bool) -> dict[str, float]:
        guesses = (names[int(page[0].argmax())] for page in answers)
        judged = [pair for pair in zip(trial.rows, guesses, strict=True) if pair[0].classes]
        pairs = Counter((row.classes[0], guess) for row, guess in judged)
        wrong = [(row, guess) for row, guess in judged if guess != row.classes[0]]
        if pretrained:
            log_confusion(trial, TASK, pairs)
        if pretrained and (shown := wrong[:SHEET_SAMPLES]):
            texts = [[guess, f"true: {row.classes[0]}"] for row, guess in shown]
            trial.show(f"{TASK}/mistakes.png", [row for row, _ in shown], texts)
        recalls = recalls_of(pairs).values()
        return {"top1": 1 - len(wrong) / len(judged), "mean_per_class": sum(recalls) / len(recalls)}

    targets = [((), numbers.get(name, NO_TARGET)) for name in taught]
    return scored_after_fine_tuning(trial, TASK, targets, PAGE, names, score)
