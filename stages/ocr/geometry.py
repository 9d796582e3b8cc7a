"""Affine maps between a page's pictures, as 3 x 3 matrices, and boxes under them."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from stages.shards.pages import Word

Matrix = NDArray[np.float64]
Boxes = NDArray[np.float64]
Run = Sequence[Word]
"""Words that were found as one line."""
SAME: Matrix = np.eye(3)


def moved(boxes: ArrayLike, matrix: Matrix) -> Boxes:
    """The level boxes around the moved ones."""
    corners = np.reshape(boxes, (-1, 4))[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    points = corners @ matrix[:2, :2].T + matrix[:2, 2]
    return np.hstack([points.min(1), points.max(1)])


def moved_runs(runs: Sequence[Run], matrix: Matrix) -> list[Run]:
    boxes = iter(moved([word.box for run in runs for word in run], matrix).tolist())
    return [[Word(word.text, next(boxes), word.confidence) for word in run] for run in runs]


def overlaps(first: ArrayLike, second: ArrayLike) -> NDArray[np.float64]:
    """The area that each of the first boxes shares with each of the second."""
    a, b = np.reshape(first, (-1, 1, 4)), np.reshape(second, (1, -1, 4))
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    return sides.clip(0).prod(2)


def areas(boxes: ArrayLike) -> NDArray[np.float64]:
    corners = np.reshape(boxes, (-1, 4))
    return (corners[:, 2:] - corners[:, :2]).prod(1)


def thicknesses(boxes: ArrayLike) -> NDArray[np.float64]:
    """The shorter sides, which tell the size of the print whichever way it runs."""
    corners = np.reshape(boxes, (-1, 4))
    return (corners[:, 2:] - corners[:, :2]).min(1)


def scaling(before: Sequence[float], after: Sequence[float]) -> Matrix:
    """From one width and height to another."""
    return np.diag([after[0] / before[0], after[1] / before[1], 1])


def turning(size: Sequence[float], angle: float) -> tuple[Matrix, tuple[float, float]]:
    """Clockwise, in radians, onto the smallest canvas that loses no corner. Also gives its size."""
    cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)
    matrix = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    ((left, top, right, bottom),) = moved([0, 0, *size], matrix).tolist()
    matrix[:2, 2] = -left, -top
    return matrix, (right - left, bottom - top)


class Picture(NamedTuple):
    pixels: NDArray[np.uint8]
    """Height x width x RGBX."""
    from_original: Matrix

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def grey(self) -> NDArray[np.uint8]:
        return np.asarray(cv2.cvtColor(self.pixels, cv2.COLOR_RGBA2GRAY))

    def onto(self, other: Self) -> Matrix:
        return other.from_original @ np.linalg.inv(self.from_original)

    def part(self, box: ArrayLike) -> "Picture":
        left, top, right, bottom = np.clip(box, 0, None).astype(int).tolist()
        shift = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]])
        return Picture(self.pixels[top:bottom, left:right], shift @ self.from_original)

    def resized(self, size: Sequence[float]) -> "Picture":
        whole = [max(1, round(side)) for side in size]
        if tuple(whole) == self.size:
            return self
        pixels = cv2.resize(self.pixels, whole, interpolation=cv2.INTER_AREA)
        return Picture(np.asarray(pixels), scaling(self.size, whole) @ self.from_original)

    def levelled(self, skew: float, longest: int) -> "Picture":
        """Turned back by the skew, on white, and no longer than `longest` pixels."""
        scale = min(1, longest / max(turning(self.size, skew)[1]))
        small = self.resized([side * scale for side in self.size])
        if not skew:
            return small
        matrix, extent = turning(small.size, -skew)
        size = [min(longest, round(side)) for side in extent]
        # OpenCV counts from the centres of pixels, and boxes from their corners.
        centred = np.column_stack([matrix[:2, :2], matrix[:2] @ (0.5, 0.5, 1) - 0.5])
        flags, border, white = cv2.INTER_CUBIC, cv2.BORDER_CONSTANT, (255,) * 4
        pixels = cv2.warpAffine(small.pixels, centred, size, None, flags, border, white)
        return Picture(np.asarray(pixels), matrix @ small.from_original)
