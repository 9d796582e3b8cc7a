"""OCR of a whole page: which way is up, how far it leans, and what its lines say."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from stages.ocr import networks
from stages.ocr.detection import Strip, find_lines
from stages.ocr.findings import Findings
from stages.ocr.geometry import Boxes, Matrix, Picture, areas, moved, overlaps
from stages.ocr.networks import Grey, Network
from stages.ocr.recognition import Reading, Recogniser
from stages.shards.pages import Box, Word

LEAST_SKEW, STEEP = math.radians(0.7), math.radians(8)
LONG_STRIP = 4
"""Times its height. A shorter one's angle says little."""
LEGIBLE, SURE_OF_UP, LINES_TO_TURN_BY = 0.7, 0.82, 5
COVERED_SHARE, GAP_MARGIN = 0.6, 64


class Engine:
    def __init__(self, min_confidence: float) -> None:
        self._min_confidence = min_confidence
        graph, alphabet = networks.recogniser()
        self._recogniser = Recogniser(Network(graph), alphabet)
        self._detector = Network(networks.detector())

    def read_page(self, picture_at: Callable[[int], Picture], longest: int) -> Findings:
        """`picture_at` draws the page after a number of clockwise quarter turns."""
        picture, grey, strips = self._look(picture_at(0))
        lying = [strip for strip in strips if _is_vertical(strip)]
        if _length(lying) > _length(strips) / 2:
            downwards, upwards = (self._trial(grey, lying, flip) for flip in (False, True))
            if max(downwards, upwards) > LEGIBLE:
                turned = picture_at(3 if downwards > upwards else 1)
                return self._read(*self._look(turned), longest)[0]
        scanned, confidence = self._read(picture, grey, strips, longest)
        level = [strip for strip in strips if not _is_vertical(strip)]
        to_beat = max(LEGIBLE, confidence + 0.1)
        if confidence < SURE_OF_UP and self._trial(grey, level, True) > to_beat:
            return self._read(*self._look(picture_at(2)), longest)[0]
        return scanned

    def read_gaps(self, picture: Picture, within: Box, covered: Boxes) -> Findings:
        """Reads only the lines, in one part of a picture, that the `covered` boxes leave out."""
        part = picture.part(np.add(within, [-GAP_MARGIN, -GAP_MARGIN, GAP_MARGIN, GAP_MARGIN]))
        grey, onto = part.grey(), part.onto(picture)
        strips = find_lines(self._detector, grey, math.prod(picture.size))
        boxes = moved([strip.box for strip in strips], onto)
        # Words are lower than their strips, so only their widths count.
        across = overlaps(boxes, covered) > areas(covered) / 2
        shares = across @ (covered[:, 2] - covered[:, 0]) / (boxes[:, 2] - boxes[:, 0])
        left = [strip for strip, share in zip(strips, shares, strict=True) if share < COVERED_SHARE]
        return self._lines(grey, left, 0, onto, picture)[0]

    def read_words(self, grey: Grey, boxes: Boxes) -> list[Reading]:
        return self._recogniser.read(grey, list(map(Strip.around, boxes.tolist())))

    def _look(self, picture: Picture) -> tuple[Picture, Grey, list[Strip]]:
        grey = picture.grey()
        return picture, grey, find_lines(self._detector, grey, grey.size) if np.ptp(grey) else []

    def _trial(self, grey: Grey, strips: Sequence[Strip], flip: bool) -> float:
        longest = sorted(strips, key=lambda strip: -strip.length / strip.height)[:LINES_TO_TURN_BY]
        tried = [strip.reversed() if flip else strip for strip in longest]
        return _confidence(tried, self._recogniser.read(grey, tried))

    def _read(
        self, picture: Picture, grey: Grey, strips: Sequence[Strip], longest: int
    ) -> tuple[Findings, float]:
        skew = _skew([strip for strip in strips if not _is_vertical(strip)])
        stored = picture.levelled(skew if abs(skew) >= LEAST_SKEW else 0, longest)
        return self._lines(grey, strips, skew, picture.onto(stored), stored)

    def _lines(
        self, grey: Grey, strips: Sequence[Strip], skew: float, onto: Matrix, stored: Picture
    ) -> tuple[Findings, float]:
        ways = [_ways_to_read(strip, skew) for strip in strips]
        readings = iter(self._recogniser.read(grey, [way for own in ways for way in own], onto))
        best = [max((next(readings) for _ in own), key=lambda r: r.confidence) for own in ways]
        runs, unread = [], []
        largest_letter = min(stored.size) / 4 / abs(onto[0, :2]).max()
        for strip, reading in zip(strips, best, strict=True):
            letters = sum(c.isalnum() for word in reading.words for c in word.text)
            if letters < 2 and min(strip.length, strip.height) > largest_letter:
                continue  # A drawing.
            if reading.confidence >= self._min_confidence:
                runs.append(reading.words)
            elif strip.length > 2 * strip.height:  # Anything shorter is usually a speck.
                unread.append(Word("", moved(strip.box, onto)[0].tolist(), reading.confidence))
        return Findings(stored, runs, unread, "ocr"), _confidence(strips, best)


def _skew(strips: Sequence[Strip]) -> float:
    """A steep one needs nearly all lines to agree, since charts slant their labels."""
    long = [strip.angle for strip in strips if strip.length > LONG_STRIP * strip.height]
    skew = float(np.median(long)) if long else 0
    if len(long) < 3 and abs(skew) < 3 * LEAST_SKEW:  # A line or two can lean by their letters.
        return 0
    agreeing = [strip for strip in strips if abs(strip.angle - skew) < STEEP / 2]
    return skew if abs(skew) < STEEP or _length(agreeing) > 0.9 * _length(strips) else 0


def _ways_to_read(strip: Strip, skew: float) -> list[Strip]:
    if not _is_vertical(strip):
        return [strip._replace(angle=skew) if strip.length < 1.5 * strip.height else strip]
    if strip.length > 2 * strip.height:
        return [strip, strip.reversed()]
    return [Strip(strip.x, strip.y, strip.height, strip.length, skew)]  # One tall character.


def _is_vertical(strip: Strip) -> bool:
    return strip.angle > math.pi / 4


def _length(strips: Sequence[Strip]) -> float:
    """Beyond a square, which has no direction."""
    return sum(max(0, strip.length - 1.5 * strip.height) for strip in strips)


def _confidence(strips: Sequence[Strip], readings: Sequence[Reading]) -> float:
    weights = [strip.length / strip.height for strip in strips]
    return float(np.average([r.confidence for r in readings], weights=weights)) if strips else 0
