"""What is looked at now and then during training: the validation loss, and sample captions."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

from torch import Tensor

from stages.events import Artifact, Log, Metrics
from stages.images.sheet import COLUMNS, contact_sheet
from stages.models.method import Captions
from stages.pretrain.checkpoints import Checkpoints
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Position
from stages.pretrain.trainer import Trainer
from stages.shards.dataset import Dataset

VALIDATION_SAMPLES = 2048
SHOWN = 2 * COLUMNS
FEWEST_SECONDS_BETWEEN_CAPTIONS = 20


@dataclass
class Review:
    """Every worker calls it, at the same steps."""

    trainer: Trainer
    checkpoints: Checkpoints
    log: Log
    validation: Dataset | None
    shown: Dataset
    batch_size: int
    micro_batch_size: int
    features: Tensor | None
    """A frozen tower's, for the validation set."""
    _captioned_at: float = 0

    def __call__(self, position: Position) -> bool:
        """Returns whether this is the best model so far, which a checkpoint should then record."""
        if position.seconds - self._captioned_at >= FEWEST_SECONDS_BETWEEN_CAPTIONS:
            self._captioned_at = position.seconds
            self._show_captions(position.step)
        if not self.validation:
            return False
        loader, batches = self._validation
        gather = partial(
            self.trainer.team.gather, places=loader.places, batch_size=loader.batch_size
        )
        losses = [self.trainer.measure(batch, gather) for batch in batches]
        means = {
            f"val/{name}": sum(float(each[name]) for each in losses) / len(losses)
            for name in losses[0]
        }
        position.history[-1] |= means
        self.log(Metrics(means, position.step))
        if position.best_step and means["val/loss"] >= position.best_loss:
            return False
        position.best_step, position.best_loss = position.step, means["val/loss"]
        self.checkpoints.save_best(self.trainer, position.step)
        return True

    @cached_property
    def _validation(self) -> tuple[Loader, list[list[Any]]]:
        """The same batches every time, without augmentation."""
        assert self.validation
        model, team = self.trainer.model, self.trainer.team
        batch_size = min(self.batch_size, max(len(self.validation), 2 * team.size))
        loader = Loader(
            [(self.validation, 1)],
            batch_size=batch_size,
            image_size=model.config.image_size,
            crop=False,
            rank=team.rank,
            workers=team.size,
            micro_batch_size=self.micro_batch_size,
            features=self.features,
        )
        steps = max(1, min(VALIDATION_SAMPLES, len(self.validation)) // batch_size)
        return loader, [list(map(model.collator(), samples)) for samples in islice(loader, steps)]

    def _show_captions(self, step: int) -> None:
        model = self.trainer.model
        if not isinstance(model, Captions) or "caption" not in self.trainer.loss_weights:
            return
        loader = Loader(
            [(self.shown, 1)], batch_size=SHOWN, image_size=model.config.image_size, crop=False
        )
        choice = loader.choose(0)
        pixels, readable = loader.pixels(choice)
        with self.trainer.evaluating():
            written = model.caption(pixels.to(self.trainer.team.device))
        if readable.all():
            texts = [
                [text, f"given: {given}"]
                for text, given in zip(written, choice.captions, strict=True)
            ]
            sheet = contact_sheet(loader.files(choice.samples), texts)
            self.log(Artifact(f"captions/step-{step:07}.png", sheet))
