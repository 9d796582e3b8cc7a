"""A frozen tower's features, computed once and kept in the root for every later run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from cluster.storage import Storage
from stages.batching import batched
from stages.errors import Rejected
from stages.events import Log, Progress
from stages.hashing import content_of, digest
from stages.images.canvas import central_view
from stages.models.files import to_safetensors
from stages.models.precision import autocast
from stages.models.pretrained import PretrainedTower
from stages.pretrain.team import Team
from stages.shards.dataset import Dataset
from stages.shards.index import Row

REVISION = 1
ROWS_PER_FILE = 512
PIXELS_PER_BATCH = 1 << 20


@dataclass(frozen=True)
class FrozenFeatures:
    tower: PretrainedTower
    image_size: int
    flip: bool
    dtype: torch.dtype

    def size_for(self, datasets: Sequence[Dataset]) -> int:
        values = sum(map(len, datasets)) * (1 + self.flip) * self.tower.tokens * self.tower.width
        return values * self.dtype.itemsize

    def of(self, datasets: Sequence[Dataset], storage: Storage, team: Team, log: Log) -> Tensor:
        """By view (plain, then mirrored) and sample. An unreadable sample's are all zero."""
        weights = content_of(to_safetensors(self.tower.state_dict()))
        folder = f"features/{digest([REVISION, weights, self.image_size, str(self.dtype)])}"

        def path_of(rows: list[Row], mirrored: bool) -> str:
            return f"{folder}/{digest([[row.sha256 for row in rows], mirrored])}.safetensors"

        files = [
            (path_of(rows, mirrored), dataset, rows, mirrored)
            for mirrored in (False, True)[: 1 + self.flip]
            for dataset in datasets
            for rows in batched(dataset.rows(), ROWS_PER_FILE)
        ]
        present = storage.sizes(folder)
        missing = [file for file in files[team.rank :: team.size] if file[0] not in present]
        for done, (path, dataset, rows, mirrored) in enumerate(missing):
            log(Progress(done, len(missing), "computing the frozen tower's features"))
            computed = torch.cat(list(self._compute(dataset, rows, mirrored, team.device)))
            storage.write(path, to_safetensors({"features": computed}))
        team.sum(torch.zeros(1))  # Waits for the other workers' files.

        shape = (1 + self.flip, sum(map(len, datasets)), self.tower.tokens, self.tower.width)
        features = torch.empty(shape, dtype=self.dtype)
        places = features.flatten(0, 1).split([len(rows) for _, _, rows, _ in files])
        for place, (path, *_) in zip(places, files, strict=True):
            place.copy_(safetensors.torch.load(storage.read(path))["features"])
        return features

    @torch.no_grad()
    def _compute(
        self, dataset: Dataset, rows: list[Row], mirrored: bool, device: torch.device
    ) -> Iterator[Tensor]:
        for files in batched(dataset.images(rows), max(8, PIXELS_PER_BATCH // self.image_size**2)):
            views = np.zeros((len(files), self.image_size, self.image_size, 3), np.uint8)
            readable = torch.zeros(len(files), 1, 1, dtype=self.dtype)
            for place, data in enumerate(files):
                try:
                    views[place], readable[place] = central_view(data, self.image_size), 1
                except Rejected:
                    continue
            pixels = torch.from_numpy(views).to(device)
            with autocast(device, self.dtype):
                features = self.tower.features(pixels.flip(2) if mirrored else pixels)
            yield features.to("cpu", self.dtype) * readable
