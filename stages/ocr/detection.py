"""Finds the lines of text in a picture."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from stages.ocr.networks import Floats, Grey

USUAL_PIXELS, MOST_ENLARGEMENT = 750_000, 1.5
SMALL_PRINT_CORE, CLOSER_LOOK = 4.5, 1.6
CORE_LOGIT, SURE_SHARE = math.log(0.3 / 0.7), 0.4
GROWTH, END_GROWTH = 1.5, 0.6


class Strip(NamedTuple):
    """A rectangle around a line, which reads along `angle`: clockwise radians from the right."""

    x: float
    y: float
    length: float
    height: float
    angle: float

    @classmethod
    def around(cls, ink: Sequence[float]) -> "Strip":
        left, top, right, bottom = ink
        margin = (bottom - top) / 3 + 1
        length, height = right - left + margin, bottom - top + margin
        return cls((left + right) / 2, (top + bottom) / 2, length, height, 0)

    @property
    def box(self) -> list[float]:
        cos, sin = abs(math.cos(self.angle)) / 2, abs(math.sin(self.angle)) / 2
        across, down = cos * self.length + sin * self.height, sin * self.length + cos * self.height
        return [self.x - across, self.y - down, self.x + across, self.y + down]

    def reversed(self) -> "Strip":
        return self._replace(angle=self.angle + math.pi)


def find_lines(network: Callable[[Grey], Floats], grey: Grey, page_pixels: int) -> list[Strip]:
    """Looks at a page in under a megapixel, and more closely if its print is too small."""
    scale = min(MOST_ENLARGEMENT, math.sqrt(USUAL_PIXELS / page_pixels))
    cores = _cores(network, grey, scale)
    if cores and scale < 0.9 and np.median([c.height for c in cores]) < SMALL_PRINT_CORE:
        scale *= CLOSER_LOOK
        cores = _cores(network, grey, scale)
    return [_grown(core, scale) for core in cores]


def _cores(network: Callable[[Grey], Floats], grey: Grey, scale: float) -> list[Strip]:
    smoothing = cv2.INTER_AREA if scale < 0.7 else cv2.INTER_LINEAR
    size = [max(1, round(side * scale)) for side in grey.shape[::-1]]
    seen = np.asarray(cv2.resize(grey, size, interpolation=smoothing), np.uint8)
    padded = np.pad(seen, [(0, -side % 64) for side in seen.shape], constant_values=seen[-1, -1])
    logits = network(padded[None])[0, 0]
    mask = cv2.dilate((logits > CORE_LOGIT).view(np.uint8), np.ones((2, 2), np.uint8))
    cores = []
    for outline in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        (x, y), (length, height), degrees = cv2.minAreaRect(outline)
        left, top, width, rows = cv2.boundingRect(outline)
        sure = np.count_nonzero(logits[top : top + rows, left : left + width] > 0)
        if min(length, height) >= 2 and sure >= SURE_SHARE * length * height:
            if length < height:
                length, height, degrees = height, length, degrees + 90
            cores.append(Strip(x, y, length, height, math.radians((degrees + 45) % 180 - 45)))
    return cores


def _grown(core: Strip, scale: float) -> Strip:
    """The network was trained to mark lines shrunk by about this margin."""
    margin = GROWTH * core.length * core.height / (core.length + core.height)
    length, height = core.length + END_GROWTH * margin, core.height + margin
    return Strip(core.x / scale, core.y / scale, length / scale, height / scale, core.angle)
