"""Fine-tunes a copy of a document model on labelled pages, and lets it answer for others."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from cluster.errors import Failure
from stages.batching import batched
from stages.evaluate.trial import Trial
from stages.events import Event, Metrics, Progress
from stages.models.method import Recipe
from stages.models.precision import compute_dtype
from stages.models.udoc.classifier import Classifier, mean_answer
from stages.models.udoc.method import Udoc
from stages.models.udoc.reader import Reader
from stages.pretrain.choices import cache_bytes
from stages.pretrain.feeding import feed
from stages.pretrain.loader import Choice
from stages.pretrain.loop import Loop, Position, Schedule
from stages.pretrain.optimizers import build_optimizers
from stages.pretrain.pages import PageLoader, RegionTable
from stages.pretrain.team import Team
from stages.pretrain.trainer import Trainer
from stages.shards.dataset import Dataset

BATCH_SIZE, WARMUP = 8, 0.05
USUAL_EPOCHS, FEWEST_USUAL_STEPS = 15, 200
PRETRAINED_LR_RISE = 2.5  # Each start has the rate that suited it on held-out forms.

Targets = Sequence[tuple[Sequence[int], int]]
"""For each training page: its regions' classes, and its own."""
Answer = Tensor
"""For one page: a row of log probabilities for itself, and then one for each region."""


def scored_after_fine_tuning(
    trial: Trial,
    task: str,
    targets: Targets,
    level: str,
    classes: Sequence[str],
    score: Callable[[list[Answer], Sequence[str], bool], dict[str, float]],
) -> dict[str, float]:
    """`score` is told the answers' classes, and whether they are the pretrained model's."""
    model, team = trial.model, Team(trial.device)
    if not isinstance(model, Udoc | Reader):
        raise Failure(f"{task} needs a document model; pretrain one with method: udoc.")

    def loader_of(dataset: Dataset, targets: Targets = ()) -> PageLoader:
        return PageLoader(
            [(dataset, 1)],
            tables=[RegionTable(dataset, model.sentences, team, trial.log)],
            targets=targets,
            batch_size=min(BATCH_SIZE, len(dataset)),
            image_size=model.config.image_size,
            seed=trial.settings.seed,
            cache_bytes=cache_bytes(team),
        )

    held_out = loader_of(trial.dataset)
    if isinstance(model, Reader):  # Such as a champion, which is scored as it is.
        if level not in model.config.classes:
            raise Failure(f"This model was not fine-tuned for {task}.")
        return score(
            list(_answers(model.copies_for(level), held_out)), model.config.classes[level], True
        )
    training = loader_of(trial.training, targets)

    def tuned_copy(number: int, pretrained: bool, curve: str) -> Classifier:
        torch.manual_seed(trial.settings.seed + number)
        classifier = Classifier.of(model, len(classes), pretrained).to(trial.device)
        usual = model.recipe.lr[model.recipe.optimizer] * (PRETRAINED_LR_RISE if pretrained else 1)
        schedule = Schedule(trial.settings.lr or usual, WARMUP, _steps(trial, training))
        _fine_tune(trial, model.recipe, classifier, training, schedule, number, curve)
        return classifier.eval()

    metrics: dict[str, float] = {}
    for pretrained in (True, False)[: 1 + trial.settings.without_pretraining]:
        suffix = "" if pretrained else "_without_pretraining"
        curve = f"{task}/loss{suffix}"
        copies = [tuned_copy(n, pretrained, curve) for n in range(trial.settings.ensemble)]
        trial.tuned.setdefault(level, (classes, copies))
        answers = list(_answers(copies, held_out))
        metrics |= {name + suffix: x for name, x in score(answers, classes, pretrained).items()}
    return metrics


def _steps(trial: Trial, loader: PageLoader) -> int:
    epochs = trial.settings.epochs
    steps = math.ceil((epochs or USUAL_EPOCHS) * loader.rows[0] / loader.batch_size)
    return steps if epochs else max(steps, FEWEST_USUAL_STEPS)


@torch.enable_grad()
def _fine_tune(
    trial: Trial,
    recipe: Recipe,
    classifier: Classifier,
    loader: PageLoader,
    schedule: Schedule,
    copy: int,
    curve: str,
) -> None:
    """Each copy goes on along the loader's order, and along the curve."""
    start, dtype = copy * (schedule.steps or 0), compute_dtype("auto", trial.device)

    def log(event: Event) -> None:
        if isinstance(event, Metrics):
            trial.log(Metrics({curve: event.values["loss"]}, start + event.step))
        elif isinstance(event, Progress):
            trial.log(event._replace(summary=f"fine-tuning copy {copy + 1}: {event.summary}"))

    optimizers = build_optimizers(classifier, recipe.optimizer, recipe.weight_decay, dtype)
    trainer = Trainer(
        classifier, optimizers, classifier.loss_weights, Team(trial.device), lambda x: x, dtype
    )
    loop = Loop(trainer, schedule, loader.batch_size, log, lambda position: None)
    cpus = torch.get_num_threads()
    loop.run(feed(loader, classifier.collator(), start, trial.device, cpus), Position())


def _answers(copies: Sequence[Classifier], loader: PageLoader) -> Iterator[Answer]:
    for rows in batched(range(loader.rows[0]), BATCH_SIZE):
        samples, count = [(0, row) for row in rows], len(rows)
        pixels, readable = loader.pixels(Choice(samples, [], [[0, 0]] * count, [False] * count, []))
        if not readable.all():
            raise Failure("A stored page is damaged.")
        for page, regions in zip(pixels, loader.regions(samples), strict=True):
            yield mean_answer(copies, page, regions.values)
