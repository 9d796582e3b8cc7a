"""What is looked at now and then during training: the validation loss, and sample captions."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean

from stages.events import Artifact, Log, Metrics
from stages.images.sheet import COLUMNS, contact_sheet
from stages.models.method import Captions
from stages.pretrain.checkpoints import Checkpoints
from stages.pretrain.choices import Choices
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Position, diverged
from stages.pretrain.trainer import Trainer
from stages.shards.dataset import Dataset

VALIDATION_SAMPLES = 2048
SHOWN = 2 * COLUMNS
FEWEST_SECONDS_BETWEEN_CAPTIONS = 20


@dataclass
class Review:
    """Every worker calls it, at the same steps."""

    log: Log
    validation: Dataset | None
    loader_kind: Callable[..., Loader]
    """For the validation set."""
    shown: Dataset
    choices: Choices
    checkpoints: Checkpoints
    _captioned_at: float = 0

    def __call__(self, trainer: Trainer, position: Position) -> bool:
        """Returns whether this is the best model so far, which a checkpoint should then record."""
        if position.seconds - self._captioned_at >= FEWEST_SECONDS_BETWEEN_CAPTIONS:
            self._captioned_at = position.seconds
            self._show_captions(trainer, position.step)
        if not self.validation:
            return False
        means = self._measure(trainer, self.validation)
        if not math.isfinite(means["val/loss"]):
            raise diverged("The validation loss", position.step)
        position.history[-1] |= means
        self.log(Metrics(means, position.step))
        if position.best_step and means["val/loss"] >= position.best_loss:
            return False
        position.best_step, position.best_loss = position.step, means["val/loss"]
        self.checkpoints.save_best(trainer, position.step)
        return True

    def _measure(self, trainer: Trainer, validation: Dataset) -> dict[str, float]:
        """On the same batches every time, without augmentation."""
        model, team = trainer.model, trainer.team
        batch_size = min(self.choices.batch_size, max(len(validation), 2 * team.size))
        loader = self.loader_kind(
            [(validation, 1)],
            batch_size=batch_size,
            image_size=model.config.image_size,
            crop=False,
            rank=team.rank,
            workers=team.size,
            micro_batch_size=self.choices.micro_batch_size,
        )
        steps = max(1, min(VALIDATION_SAMPLES, len(validation)) // batch_size)
        gather = partial(team.gather, places=loader.places, batch_size=batch_size)
        batches = (list(map(model.collator(), samples)) for samples in islice(loader, steps))
        losses = [trainer.measure(batch, gather) for batch in batches]
        return {f"val/{name}": fmean(float(each[name]) for each in losses) for name in losses[0]}

    def _show_captions(self, trainer: Trainer, step: int) -> None:
        model = trainer.model
        if not isinstance(model, Captions) or "caption" not in trainer.loss_weights:
            return
        loader = Loader(
            [(self.shown, 1)], batch_size=SHOWN, image_size=model.config.image_size, crop=False
        )
        choice = loader.choose(0)
        pixels, readable = loader.pixels(choice)
        with trainer.evaluating():
            written = model.caption(pixels.to(trainer.team.device))
        if readable.all():
            texts = [
                [text, f"given: {given}"]
                for text, given in zip(written, choice.captions, strict=True)
            ]
            images = list(loader.files(choice.samples))
            shown = [hashlib.sha256(image).hexdigest() for image in images]
            self.log(Artifact(f"captions/step-{step:07}.png", contact_sheet(images, texts), shown))
