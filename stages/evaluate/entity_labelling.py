"""Gives each annotated region its label, such as FUNSD's question, answer or header."""

from collections import Counter
from collections.abc import Iterable, Sequence

from cluster.errors import Failure
from stages.evaluate.counting import log_confusion, precision_recall_f1
from stages.evaluate.fine_tuning import Answer, scored_after_fine_tuning
from stages.evaluate.trial import Trial
from stages.events import Artifact
from stages.models.udoc.reader import REGIONS
from stages.models.udoc.regions import NO_TARGET
from stages.ocr.drawing import draw_page
from stages.shards.index import Row
from stages.shards.pages import layout_of

TASK = "entity_labelling"
NO_ENTITY = ("other", "o")
DRAWN_PAGES = 4


def entity_labelling(trial: Trial) -> dict[str, float]:
    """F1 over all entities. As is usual for FUNSD, `other` is no entity."""
    taught, truth = _labels(trial.training.rows(), "train"), _labels(trial.rows, "from")
    names = sorted({label for page in taught for label in page if label})
    numbers = {name: number for number, name in enumerate(names)}
    targets = [([numbers.get(label, NO_TARGET) for label in page], NO_TARGET) for page in taught]

    def score(answers: list[Answer], names: Sequence[str], pretrained: bool) -> dict[str, float]:
        guessed = [[names[best] for best in page[1:].argmax(1).tolist()] for page in answers]
        pages = zip(truth, guessed, strict=True)
        pairs = Counter(pair for page in pages for pair in zip(*page, strict=True) if pair[0])
        if pretrained:
            log_confusion(trial, TASK, pairs)
            _draw(trial, truth, guessed)
        precision, recall, f1 = precision_recall_f1(
            shared=sum(n for (true, guess), n in pairs.items() if true == guess not in NO_ENTITY),
            found=sum(n for (_, guess), n in pairs.items() if guess not in NO_ENTITY),
            true=sum(n for (true, _), n in pairs.items() if true not in NO_ENTITY),
        )
        return {"f1": f1, "precision": precision, "recall": recall}

    return scored_after_fine_tuning(trial, TASK, targets, REGIONS, names, score)


def _labels(rows: Iterable[Row], setting: str) -> list[list[str]]:
    pages = (layout_of(row.layout)["regions"] if row.layout else [] for row in rows)
    labels = [[region.get("label", "") for region in regions] for regions in pages]
    if not any(map(any, labels)):
        raise Failure(f"The pages of `{setting}` have no labelled region; give them annotations.")
    return labels


def _draw(trial: Trial, truth: list[list[str]], guessed: list[list[str]]) -> None:
    rows = trial.rows[:DRAWN_PAGES]
    for number, (row, image) in enumerate(zip(rows, trial.dataset.images(rows), strict=True)):
        pairs = zip(truth[number], guessed[number], strict=True)
        notes = [guess if guess == true else f"{guess}, but is {true}" for true, guess in pairs]
        drawn = draw_page(image, layout_of(row.layout), notes)
        trial.log(Artifact(f"{TASK}/{number}.jpg", drawn, [row.key]))
