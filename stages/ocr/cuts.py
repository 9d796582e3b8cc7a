"""A line cut out for the recogniser, and where in it the ink of each word lies."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from stages.ocr.detection import Strip
from stages.ocr.geometry import Matrix, moved
from stages.ocr.networks import Grey

COLUMNS_PER_STATE = 8
# Few widths, read in order: each change of shape costs as much as a short line, and a new one more.
WIDTH_RATIO, NARROWEST, WIDEST = 1.3, 32, 6400
BOX_MARGIN = 0.05
STROKE_SHARE, REACH_STATES = 0.2, 3


class Cut:
    """Level, `rows` pixels high, and about as wide as it would be at a height of `scale`."""

    def __init__(self, grey: Grey, strip: Strip, onto: Matrix, rows: int, scale: int) -> None:
        wanted = min(WIDEST, max(NARROWEST, scale * strip.length / strip.height))
        rounded = NARROWEST * WIDTH_RATIO ** round(math.log(wanted / NARROWEST, WIDTH_RATIO))
        width = round(rounded / COLUMNS_PER_STATE) * COLUMNS_PER_STATE
        cos, sin = math.cos(strip.angle), math.sin(strip.angle)
        axes = np.array([[cos, -sin], [sin, cos]]) * (strip.length / width, strip.height / rows)
        corner = (strip.x, strip.y) - axes @ (width / 2, rows / 2)
        self._to_page = onto @ np.vstack([np.column_stack([axes, corner]), [0, 0, 1]])
        # Large print is sampled finely and then averaged, or thin strokes would be skipped.
        fine = max(1, min(4, round(strip.height / rows)))
        sampling = np.column_stack([axes / fine, corner + axes.sum(1) / (2 * fine) - 0.5])
        size, flags = (fine * width, fine * rows), cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        pixels = cv2.warpAffine(grey, sampling, size, None, flags, cv2.BORDER_REPLICATE)
        self.pixels: Grey = np.asarray(
            cv2.resize(pixels, (width, rows), None, 0, 0, cv2.INTER_AREA)
        )

    def boxes(self, spans: Sequence[tuple[int, int]]) -> list[list[float]]:
        """For words by their first and last state: the box around their ink, on the page."""
        return moved(list(self._inked(spans)), self._to_page).tolist()

    def share_near(self, states: Sequence[int]) -> float:
        """Of the upright strokes. The network passes in silence over scripts that it lacks."""
        strokes = self._ink.sum(0) > STROKE_SHARE * len(self._ink)
        read = np.zeros(len(strokes) // COLUMNS_PER_STATE + 2 * REACH_STATES, bool)
        read[np.add.outer(states, range(2 * REACH_STATES + 1))] = True
        near = read[REACH_STATES:-REACH_STATES].repeat(COLUMNS_PER_STATE)
        return float(near[strokes].mean()) if strokes.any() else 1

    @cached_property
    def _ink(self) -> Grey:
        ink = cv2.threshold(self.pixels, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)[1]
        rows, width = ink.shape
        if ink[[0, -1]].mean() > 0.5 and ink.mean() > 0.5:  # Light on dark.
            ink = 1 - ink
        if width > 4 * rows:
            ink[ink.sum(1) > 0.9 * width] = 0  # An underline would join the words.
        _, marks, stats, _ = cv2.connectedComponentsWithStats(ink)
        top, bottom = stats[:, 1], stats[:, 1] + stats[:, 3]
        neighbours = ((top == 0) & (bottom < 0.35 * rows)) | ((bottom == rows) & (top > 0.7 * rows))
        return np.asarray(ink * ~neighbours.take(marks), np.uint8)

    def _inked(self, spans: Sequence[tuple[int, int]]) -> Iterator[tuple[float, ...]]:
        columns, margin = self._ink.sum(0), BOX_MARGIN * len(self._ink)
        centres = [[int(COLUMNS_PER_STATE * (state + 0.5)) for state in span] for span in spans]
        gaps = [_widest_gap(columns, left[1], right[0]) for left, right in pairwise(centres)]
        reach = (REACH_STATES + 1) * COLUMNS_PER_STATE
        for (start, stop), (first, last) in zip(
            pairwise([0, *gaps, len(columns)]), centres, strict=True
        ):
            start, stop = max(start, first - reach), min(stop, last + reach)
            x, y, width, height = cv2.boundingRect(self._ink[:, start:stop])
            if not width:
                x, y, width, height = 0, 0, stop - start, len(self._ink)
            x += start
            yield x - margin, y - margin, x + width + margin, y + height + margin


def _widest_gap(columns: Grey, start: int, stop: int) -> int:
    """The middle of the longest stretch of the least ink."""
    between = columns[start:stop]
    inked = np.flatnonzero(np.concatenate([[True], between > between.min(), [True]]))
    widest = np.diff(inked).argmax()
    return start + int(inked[widest] + inked[widest + 1] - 1) // 2
