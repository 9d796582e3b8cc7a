"""From words to the parts of a page's layout."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stages.ocr.geometry import Run
from stages.ocr.grouping import Line, Paragraph, lines_of, overlays, paragraphs_of, sentence_starts
from stages.ocr.order import reading_order
from stages.shards.pages import Part, Word


class Parts(NamedTuple):
    words: list[Part]
    lines: list[Part]
    regions: list[Part]


def grouped(runs: Sequence[Run], size: tuple[int, int], by_sentence: bool) -> Parts:
    lines = lines_of(runs)
    marked = list(zip(lines, overlays(lines), strict=True))
    paragraphs = paragraphs_of([line for line, overlay in marked if not overlay])
    ordered = [paragraphs[number] for number in reading_order(paragraphs)]
    ordered += [[line] for line, overlay in marked if overlay]
    return _parts([(paragraph, "") for paragraph in ordered], size, by_sentence)


def as_given(regions: Sequence[Run], labels: Sequence[str], size: tuple[int, int]) -> Parts:
    paragraphs = list(map(_given_lines, regions))
    ordered = [(paragraphs[number], labels[number]) for number in reading_order(paragraphs)]
    return _parts(ordered, size, by_sentence=False)


def _given_lines(words: Run) -> Paragraph:
    breaks = [
        index
        for index, (before, word) in enumerate(pairwise(words), 1)
        if word.box[0] < before.box[0] and word.box[1] > (before.box[1] + before.box[3]) / 2
    ]
    return [Line.of(words[start:stop]) for start, stop in pairwise([0, *breaks, len(words)])]


def _parts(
    labelled: Sequence[tuple[Paragraph, str]], size: tuple[int, int], by_sentence: bool
) -> Parts:
    words: list[Word] = []
    line_starts, region_labels = [], {}
    for paragraph, label in labelled:
        first = len(words)
        for line in paragraph:
            line_starts.append(len(words))
            words += line.words
        for start in sentence_starts(words[first:]) if by_sentence else [0]:
            region_labels[first + start] = label
    if not words:
        return Parts([], [], [])
    texts, edges, chances = zip(*words, strict=True)
    # Outwards, so that no box is empty.
    corners = np.floor(np.array(edges) + np.array([0.01, 0.01, 0.99, 0.99])).astype(int)
    corners[:, :2] = corners[:, :2].clip(0, np.array(size) - 1)
    corners[:, 2:] = corners[:, 2:].clip(corners[:, :2] + 1, size)

    def spans(starts: list[int]) -> list[Part]:
        stops = [*starts[1:], len(words)]
        lows, highs = np.minimum.reduceat(corners, starts), np.maximum.reduceat(corners, starts)
        boxes = np.hstack([lows[:, :2], highs[:, 2:]]).tolist()
        means = (np.add.reduceat(chances, starts) / np.subtract(stops, starts)).round(3).tolist()
        return [
            {"text": " ".join(texts[a:b]), "box": box, "confidence": mean, "words": [a, b]}
            for a, b, box, mean in zip(starts, stops, boxes, means, strict=True)
        ]

    regions = spans(list(region_labels))
    for region, label in zip(regions, region_labels.values(), strict=True):
        if label:
            region["label"] = label
    rounded = zip(texts, corners.tolist(), np.round(chances, 3).tolist(), strict=True)
    listed: list[Part] = [{"text": text, "box": box, "confidence": p} for text, box, p in rounded]
    return Parts(listed, spans(line_starts), regions)
