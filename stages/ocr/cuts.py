"""A line cut out for the recogniser, and where in it the ink of each word lies."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import cv2
import numpy as np

from stages.ocr.detection import Strip
from stages.ocr.geometry import Matrix, moved, scaling
from stages.ocr.networks import Grey

COLUMNS_PER_STATE = 8
ROWS = 48  # The network's own height. Fewer are faster, but lose letters.
# Time goes with width, so a line gets as much as its strokes need: less for a typewriter's.
COLUMNS_PER_STROKE, MOST_SQUEEZE, LEAST_SQUEEZE = 12, 0.65, 0.92
# Few widths, read in order: each change of shape costs as much as a short line, and a new one more.
WIDTH_RATIO, NARROWEST, WIDEST = 1.3, 32, 6400
BOX_MARGIN = 0.05
STROKE_SHARE, REACH_STATES = 0.2, 3


class Cut:
    """Level, and of the height that the network reads."""

    def __init__(self, grey: Grey, strip: Strip, onto: Matrix) -> None:
        natural = min(WIDEST, max(NARROWEST, round(ROWS * strip.length / strip.height)))
        pixels, to_picture = _levelled(grey, strip, natural)
        ink = _ink_of(pixels)
        strokes = int(np.count_nonzero(ink[ROWS // 2, 1:] > ink[ROWS // 2, :-1]))
        needed = ROWS + COLUMNS_PER_STROKE * strokes
        width = _rounded(min(max(needed, MOST_SQUEEZE * natural), LEAST_SQUEEZE * natural))
        self._to_page = onto @ to_picture @ scaling((width, 1), (natural, 1))
        self.pixels: Grey = np.asarray(cv2.resize(pixels, (width, ROWS)))
        self._ink: Grey = np.asarray(
            cv2.resize(ink, (width, ROWS), interpolation=cv2.INTER_NEAREST)
        )

    def boxes(self, spans: Sequence[tuple[int, int]]) -> list[list[float]]:
        """For words by their first and last state: the box around their ink, on the page."""
        return moved(list(self._inked(spans)), self._to_page).tolist()

    def share_near(self, states: Sequence[int]) -> float:
        """Of the upright strokes. The network passes in silence over scripts that it lacks."""
        strokes = self._ink.sum(0) > STROKE_SHARE * ROWS
        read = np.zeros(len(strokes) // COLUMNS_PER_STATE + 2 * REACH_STATES, bool)
        read[np.add.outer(states, range(2 * REACH_STATES + 1))] = True
        near = read[REACH_STATES:-REACH_STATES].repeat(COLUMNS_PER_STATE)
        return float(near[strokes].mean()) if strokes.any() else 1

    def _inked(self, spans: Sequence[tuple[int, int]]) -> Iterator[tuple[float, ...]]:
        columns, margin = self._ink.sum(0), BOX_MARGIN * ROWS
        centres = [[int(COLUMNS_PER_STATE * (state + 0.5)) for state in span] for span in spans]
        gaps = [_widest_gap(columns, left[1], right[0]) for left, right in pairwise(centres)]
        reach = (REACH_STATES + 1) * COLUMNS_PER_STATE
        for (start, stop), (first, last) in zip(
            pairwise([0, *gaps, len(columns)]), centres, strict=True
        ):
            start, stop = max(start, first - reach), min(stop, last + reach)
            x, y, width, height = cv2.boundingRect(self._ink[:, start:stop])
            if not width:
                x, y, width, height = 0, 0, stop - start, ROWS
            x += start
            yield x - margin, y - margin, x + width + margin, y + height + margin


def _levelled(grey: Grey, strip: Strip, width: int) -> tuple[Grey, Matrix]:
    """With the way back to the picture."""
    cos, sin = math.cos(strip.angle), math.sin(strip.angle)
    axes = np.array([[cos, -sin], [sin, cos]]) * (strip.length / width, strip.height / ROWS)
    corner = (strip.x, strip.y) - axes @ (width / 2, ROWS / 2)
    # Large print is sampled finely and then averaged, or thin strokes would be skipped.
    fine = max(1, min(4, round(strip.height / ROWS)))
    sampling = np.column_stack([axes / fine, corner + axes.sum(1) / (2 * fine) - 0.5])
    size, flags = (fine * width, fine * ROWS), cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    pixels = cv2.warpAffine(grey, sampling, size, None, flags, cv2.BORDER_REPLICATE)
    pixels = cv2.resize(pixels, (width, ROWS), interpolation=cv2.INTER_AREA)
    return np.asarray(pixels), np.vstack([np.column_stack([axes, corner]), [0, 0, 1]])


def _ink_of(pixels: Grey) -> Grey:
    """Also paints out the tails of the lines above and below, which would be read as accents."""
    ink = cv2.threshold(pixels, 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)[1]
    if ink[[0, -1]].mean() > 0.5 and ink.mean() > 0.5:  # Light on dark.
        ink = 1 - ink
    paper = cv2.mean(pixels, 1 - ink)[0]
    if ink.shape[1] > 4 * ROWS:
        ink[ink.sum(1) > 0.9 * ink.shape[1]] = 0  # An underline would join the words.
    _, marks, stats, _ = cv2.connectedComponentsWithStats(ink)
    top, bottom = stats[:, 1], stats[:, 1] + stats[:, 3]
    strays = ((top == 0) & (bottom < 0.35 * ROWS)) | ((bottom == ROWS) & (top > 0.7 * ROWS))
    if strays[1:].any():
        tails = (strays.take(marks) & ink.view(bool)).view(np.uint8)
        ink -= tails
        pixels[cv2.dilate(tails, np.ones((3, 3), np.uint8)) > ink] = paper
    return np.asarray(ink)


def _rounded(width: float) -> int:
    steps = max(0, round(math.log(width / NARROWEST, WIDTH_RATIO)))
    return round(NARROWEST * WIDTH_RATIO**steps / COLUMNS_PER_STATE) * COLUMNS_PER_STATE


def _widest_gap(columns: Grey, start: int, stop: int) -> int:
    """The middle of the longest stretch of the least ink."""
    between = columns[start:stop]
    inked = np.flatnonzero(np.concatenate([[True], between > between.min(), [True]]))
    widest = np.diff(inked).argmax()
    return start + int(inked[widest] + inked[widest + 1] - 1) // 2
