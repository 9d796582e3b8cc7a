"""Checkpoints: the tensors first, then the record that makes them count."""

from contextlib import suppress
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from cluster.storage import Storage, Stored, unique_name
from stages.models.files import to_safetensors
from stages.output import Record, commit, parse
from stages.pretrain.loop import Position
from stages.pretrain.trainer import Trainer

KEPT = 2


class Checkpoint(Record):
    position: Position
    tensors: Stored


@dataclass(frozen=True)
class Checkpoints:
    storage: Storage
    folder: str

    def save(self, trainer: Trainer, position: Position) -> None:
        state = trainer.state()
        if trainer.team.rank != 0:
            return
        stem = f"{self.folder}/{position.step:012}"
        tensors = self.storage.write(f"{stem}-{unique_name()}.safetensors", to_safetensors(state))
        commit(self.storage, f"{stem}.json", Checkpoint(position=position, tensors=tensors))
        self._prune()

    def save_best(self, trainer: Trainer, step: int) -> None:
        """It counts once a checkpoint names its step."""
        if weights := trainer.weights():
            self.storage.write(self._best_path(step), to_safetensors(weights))

    def best(self, step: int) -> dict[str, Tensor]:
        return safetensors.torch.load(self.storage.read(self._best_path(step)))

    def _best_path(self, step: int) -> str:
        return f"{self.folder}/best/{step:012}.safetensors"

    def _prune(self) -> None:
        oldest = self.storage.records(self.folder)[-KEPT:][0]
        with suppress(FileNotFoundError):  # Another run of the same step may be pruning too.
            best = self._best_path(parse(Checkpoint, self.storage.read(oldest)).position.best_step)
            older = [path for path in self.storage.sizes(f"{self.folder}/best") if path < best]
            older += [
                path
                for path in self.storage.sizes(self.folder)
                if path < oldest.removesuffix(".json")
            ]
            for path in older:
                if not path.endswith(".partial"):
                    self.storage.remove(path)

    def resume(self, trainer: Trainer) -> Position:
        """Restores the latest whole checkpoint, if there is one."""
        latest = self._latest() if trainer.team.rank == 0 else None
        (step,) = trainer.team.agree(latest.position.step if latest else 0)
        if not step:
            return Position()
        checkpoint = parse(Checkpoint, self.storage.read(f"{self.folder}/{int(step):012}.json"))
        trainer.restore(safetensors.torch.load(self.storage.read(checkpoint.tensors.path)))
        return checkpoint.position

    def _latest(self) -> Checkpoint | None:
        for path in reversed(self.storage.records(self.folder)):
            with suppress(FileNotFoundError):  # Another run of the same step may have pruned it.
                checkpoint = parse(Checkpoint, self.storage.read(path))
                if not self.storage.damaged([checkpoint.tensors]):
                    return checkpoint
        return None
