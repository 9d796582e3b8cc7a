"""A fine-tuned document model's answers for pages."""

import io
from collections.abc import Iterator, Sequence

import torch
from PIL import Image

from stages.images.canvas import squeezed
from stages.models.method import Model
from stages.models.udoc.reader import PAGE, REGIONS, Reader
from stages.models.udoc.regions import region_values
from stages.predict.predictor import Prepared
from stages.predict.question import Answer
from stages.shards.pages import layout_of


def read_pages(model: Model, pages: Sequence[Prepared], device: torch.device) -> Iterator[Answer]:
    assert isinstance(model, Reader)
    for image, stored in pages:
        if not stored:
            yield Answer(error="not_a_page: this model reads what an ocr step stores")
            continue
        layout = layout_of(stored)
        (values,) = region_values([(layout, Image.open(io.BytesIO(image)).size)], model.sentences)
        pixels = torch.from_numpy(squeezed(image, model.config.image_size)).to(device)
        found = model.read_page(pixels, values)
        label, score = found[PAGE][0] if PAGE in found else (None, None)
        regions = [
            {"text": region["text"], "box": region["box"], "label": name, "score": chance}
            for region, (name, chance) in zip(
                layout["regions"], found.get(REGIONS, ()), strict=False
            )
        ]
        yield Answer(label=label, score=score, regions=regions if REGIONS in found else None)
