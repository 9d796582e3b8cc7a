"""Where a page has marks, to hold its text layer against."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from stages.ocr.geometry import Boxes
from stages.shards.pages import Box, around

LEAST_CONTRAST, LEAST_STRAY_CONTRAST = 12, 48
FEWEST_EDGES, USUAL_EDGES = 0.3, 0.9  # For each letter, in each row.
BLANK_TO_FILL = re.compile("[-_\u2014]{2}")
LETTER_HEIGHTS = range(5, 80)


class Strays(NamedTuple):
    """The marks that no word covers."""

    letters: float
    """About how many they could be."""
    box: Box


class Ink:
    """Where a picture has edges, at half its size. So light text on a dark ground is ink too."""

    def __init__(self, grey: NDArray[np.uint8]) -> None:
        even = grey[: max(2, len(grey) & ~1), : max(2, grey.shape[1] & ~1)]
        size = [-(-side // 2) for side in even.shape[::-1]]
        half = cv2.resize(even, size, interpolation=cv2.INTER_AREA)
        self._edges = cv2.morphologyEx(half, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
        self._upright = cv2.morphologyEx(half, cv2.MORPH_GRADIENT, np.ones((1, 2), np.uint8))

    def under(self, boxes: Boxes, texts: Sequence[str]) -> list[int]:
        """The words that show: not white, cropped away or blacked out.

        Only upright edges count, of which letters have several each and a bar has two.
        """
        sums = cv2.integral((self._upright > LEAST_CONTRAST).view(np.uint8))
        x0, y0, x1, y1 = self._cells(boxes, 0).T
        inset = x1 - x0 > 6
        x0, x1 = x0 + 2 * inset, x1 - inset
        edges = sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0]
        thickness = np.minimum(x1 - x0, y1 - y0)
        per_letter = edges / (thickness * np.array(list(map(len, texts)))).clip(1)
        shown = per_letter > FEWEST_EDGES
        for index in np.flatnonzero((per_letter < USUAL_EDGES) & (thickness > 0)).tolist():
            own = np.s_[y0[index] : y1[index], x0[index] : x1[index]]
            if not any(map(str.isalnum, texts[index])):  # A dash has no upright edge to speak of.
                shown[index] = self._edges[own].max() > LEAST_CONTRAST
            elif not BLANK_TO_FILL.search(texts[index]):  # A bar may leave a word's ends in view.
                marked = np.flatnonzero(
                    np.r_[True, self._upright[own].max(0) > LEAST_CONTRAST, True]
                )
                shown[index] &= np.diff(marked).max() < 2 * thickness[index] + 2
        return np.flatnonzero(shown).tolist()

    def outside(self, boxes: Boxes) -> Strays:
        stray = (self._edges > LEAST_STRAY_CONTRAST).view(np.uint8)
        for x0, y0, x1, y1 in self._cells(boxes, 1).tolist():
            stray[y0:y1, x0:x1] = 0
        letters, marks = 0.0, []
        for outline in cv2.findContours(stray, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
            # A frame or a table's cell has few corners for its width.
            if len(outline) > 8:
                x, y, width, height = cv2.boundingRect(outline)
                if height in LETTER_HEIGHTS:
                    letters += min(1.5 * width / height, len(outline) / 12)
                    marks.append([2 * x, 2 * y, 2 * (x + width), 2 * (y + height)])
        return Strays(letters, around(marks or [[0] * 4]))

    def _cells(self, boxes: Boxes, margin: int) -> NDArray[np.int64]:
        cells = np.floor(boxes / 2).astype(np.int64) + np.array([0, 0, 1, 1])
        cells += margin * np.array([-1, -1, 1, 1])
        return cells.clip(0, self._edges.shape[::-1] * 2)
