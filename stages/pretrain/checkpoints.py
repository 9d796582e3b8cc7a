"""Checkpoints: the tensors first, then the record that makes them count."""

from contextlib import suppress
from dataclasses import dataclass

import safetensors.torch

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
        if trainer.team.rank != 0:
            return
        stem = f"{self.folder}/{position.step:012}"
        path = f"{stem}-{unique_name()}.safetensors"
        tensors = self.storage.write(path, to_safetensors(trainer.state()))
        commit(self.storage, f"{stem}.json", Checkpoint(position=position, tensors=tensors))
        oldest_kept = self.storage.records(self.folder)[-KEPT:][0].removesuffix(".json")
        for path in self.storage.sizes(self.folder):
            if path < oldest_kept and path.endswith((".json", ".safetensors")):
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
