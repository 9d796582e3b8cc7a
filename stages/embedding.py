"""Stored images and texts as a model's unit vectors."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.errors import Failure
from stages.batching import batched
from stages.images.canvas import central_view
from stages.labels.names import words_of
from stages.labels.prompts import fill
from stages.models.method import Embeds, Model

PIXELS_PER_BATCH = 1 << 21
TEXTS_PER_BATCH = 512


def images_per_batch(image_size: int) -> int:
    return max(16, min(256, PIXELS_PER_BATCH // image_size**2))


def views_of(images: Iterable[bytes], image_size: int, device: torch.device) -> Tensor:
    view = partial(central_view, image_size=image_size)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        views = list((threads.map if device.type == "cuda" else map)(view, images))
    return torch.from_numpy(np.stack(views)).to(device)


class Embedder:
    """For a model that is on the device already."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._image_size, self._device = model.config.image_size, device
        if not isinstance(model, Embeds):
            raise Failure("This model does not embed images and texts; it reads documents.")
        self._model: Embeds = model

    def images(self, images: Iterable[bytes]) -> Iterator[Tensor]:
        """A batch at a time."""
        for batch in batched(images, images_per_batch(self._image_size)):
            embeddings = self._model.embed_images(views_of(batch, self._image_size, self._device))
            if not embeddings.isfinite().all():
                raise Failure("The model's embeddings are not finite; its training diverged.")
            yield embeddings.float()

    def texts(self, texts: Sequence[str]) -> Tensor:
        return torch.cat(
            list(map(self._model.embed_texts, batched(texts, TEXTS_PER_BATCH)))
        ).float()

    def classes(self, names: Sequence[str], prompts: Sequence[str]) -> Tensor:
        """Each is the mean of its prompts."""
        sentences = [fill(prompt, words_of([name])) for name in names for prompt in prompts]
        return F.normalize(self.texts(sentences).unflatten(0, (-1, len(prompts))).mean(1))

    @property
    def scale(self) -> Tensor:
        return self._model.scale()
