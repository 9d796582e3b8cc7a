"""A page's regions as numbers, and batches of them."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stages.models.method import Regions, Samples
from stages.models.packing import Packing
from stages.models.precision import autocast, compute_dtype
from stages.models.sentences import SentenceEncoder
from stages.shards.pages import Layout, Part

FILLER, START, REGION, END = range(4)
BOX, COMPANY, SPELLING = 4, 12, 16
SURFACE = COMPANY + SPELLING
NO_TARGET = -1


def region_values(
    pages: Sequence[tuple[Layout, tuple[int, int]]], encoder: SentenceEncoder
) -> list[np.ndarray]:
    """For each layout and picture size: a float16 row for each region, its text's vector last."""
    rows = [measured(layout, size) for layout, size in pages]
    texts = [region["text"] for layout, _ in pages for region in layout["regions"]]
    device = encoder.backbone.device
    with autocast(device, compute_dtype("auto", device)):
        vectors = np.split(encoder.embed(texts).numpy(), np.cumsum(list(map(len, rows))))
    return [np.hstack(pair).astype("<f2") for pair in zip(rows, vectors, strict=False)]


def measured(layout: Layout, size: tuple[int, int]) -> np.ndarray:
    """Each region's box, as shares of the page, its company, and what a sentence vector hides."""
    heights = [word["box"][3] - word["box"][1] for word in layout["words"]]
    usual = statistics.median(heights or [1])
    rows = [
        [
            *np.divide(region["box"], size * 2),
            *_spelling(region, statistics.median(heights[slice(*region["words"])]) / usual),
        ]
        for region in layout["regions"]
    ]
    boxes, spelling = np.hsplit(np.reshape(rows, (len(rows), BOX + SPELLING)), [BOX])
    return np.hstack([boxes, _company(boxes, usual / size[1]), spelling])


def _company(boxes: np.ndarray, line: float) -> np.ndarray:
    """How far the next region is on each side, and how many line up with this one."""
    left, top, right, bottom = boxes.T[..., None]
    others = ~np.eye(len(boxes), dtype=bool)
    row = others & (np.minimum(bottom, bottom.T) - np.maximum(top, top.T) > line / 3)
    column = others & ~row & (right > left.T) & (left < right.T)
    sides = [(row & (left > left.T), left - right.T), (row & (left < left.T), left.T - right)]
    sides += [(column & (top > top.T), top - bottom.T), (column & (top < top.T), top.T - bottom)]
    gaps = [
        np.arcsinh(np.where(near, gap, 1).min(1, initial=1) / line) - 2.5 for near, gap in sides
    ]
    lined_up = [
        others & (abs(edge - edge.T) < line / 2) for edge in (left, right, (left + right) / 2)
    ]
    counts = [np.log1p(near.sum(1)) - 1 for near in (*lined_up, *(near for near, _ in sides))]
    return np.column_stack([*gaps, *counts, 8 * abs(left + right - 1)[:, 0].clip(0, 0.4) - 1.5])


def _spelling(region: Part, print_size: float) -> list[float]:
    text, words = region["text"], region["text"].split()

    def share(items: Sequence[str], test: str) -> float:
        return sum(getattr(item, test)() for item in items) / max(1, len(items))

    flags = [text.endswith(mark) for mark in ":.?)"]
    flags += [":" in text, not text, text[:1].isupper(), text[:1].isdigit(), text[:1] == "("]
    shares = [share(text, test) for test in ("isupper", "islower", "isdigit")]
    shares.append(share(words, "istitle"))
    sizes = [math.log1p(len(text)) - 2.5, math.log1p(len(words)) - 1, 3 * math.log(print_size)]
    return [2 * value - 1 for value in (*flags, *shares)] + sizes


class Batch(NamedTuple):
    """Each page's tokens are a start mark, its regions and an end mark. Marks span the page."""

    pixels: Tensor
    packing: Packing
    kinds_T: Tensor
    boxes_T4: Tensor
    texts_TD: Tensor
    targets_T: Tensor
    valid: Tensor
    seeds: Tensor


def collate(most_regions: int, samples: Samples) -> Batch:
    """Of a longer page, a stretch in reading order that the sample's seed chooses."""
    values, kinds, targets = [], [], []
    for regions, seed in zip(samples.regions, samples.seeds.tolist(), strict=True):
        count = min(most_regions, len(regions.values))
        own = slice(start := seed % (len(regions.values) - count + 1), start + count)
        mark = np.zeros((1, regions.values.shape[1]), np.float32)
        mark[0, 2:BOX] = 1
        values += [mark, regions.values[own], mark]
        kinds.append([START, *[REGION] * count, END])
        targets += [regions.page_target, *(regions.targets[own] or [NO_TARGET] * count), NO_TARGET]
    packing = Packing.of(np.array(list(map(len, kinds))))
    table = np.concatenate(values, dtype=np.float32)
    filled = torch.from_numpy(np.pad(table, [(0, len(packing.slots_T) - len(table)), (0, 0)]))
    return Batch(
        samples.pixels,
        packing,
        packing.fill(np.concatenate(kinds)),
        filled[:, :BOX],
        filled[:, BOX:],
        packing.fill(np.array(targets) - NO_TARGET) + NO_TARGET,
        samples.valid,
        samples.seeds,
    )


def stretches(regions: Regions, most_regions: int) -> list[Regions]:
    """A page in even parts, none longer than the model can take."""
    parts = max(1, math.ceil(len(regions.values) / most_regions))
    return [Regions(values) for values in np.array_split(regions.values, parts)]
