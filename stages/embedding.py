"""Stored images and texts as a model's unit vectors."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cluster.errors import Failure
from stages.batching import batched
from stages.images.canvas import central_view
from stages.models.method import Embeds, Method

PIXELS_PER_BATCH = 1 << 21
TEXTS_PER_BATCH = 512


def views_of(images: Iterable[bytes], image_size: int, device: torch.device) -> Tensor:
    with ThreadPoolExecutor(torch.get_num_threads() if device.type == "cuda" else 1) as threads:
        views = list(threads.map(partial(central_view, image_size=image_size), images))
    return torch.from_numpy(np.stack(views)).to(device)


class Embedder:
    def __init__(self, model: Method, device: torch.device) -> None:
        self._image_size, self._device = model.config.image_size, device
        if not isinstance(model.to(device).eval(), Embeds):
            raise Failure("This model does not embed images and texts; it reads documents.")
        self._model: Embeds = model  # type: ignore[assignment]

    def images(self, images: Iterable[bytes]) -> Iterator[Tensor]:
        """A batch at a time."""
        for batch in batched(images, max(16, min(256, PIXELS_PER_BATCH // self._image_size**2))):
            embeddings = self._model.embed_images(views_of(batch, self._image_size, self._device))
            if not embeddings.isfinite().all():
                raise Failure("The model's embeddings are not finite; its training diverged.")
            yield embeddings.float()

    def texts(self, texts: Sequence[str]) -> Tensor:
        return torch.cat(
            list(map(self._model.embed_texts, batched(texts, TEXTS_PER_BATCH)))
        ).float()
