"""The geometry of the page's charts. The template turns it into SVG, and escapes every text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

CHART_WIDTH, CHART_HEIGHT, MOST_POINTS, BINS = 300, 110, 300, 24
NODE_WIDTH, NODE_HEIGHT, COLUMN_GAP, ROW_GAP = 196, 74, 44, 14


class Chart(NamedTuple):
    title: str
    x_range: tuple[str, str]
    y_range: tuple[str, str]
    line: str = ""
    """Points, as SVG lists them."""
    bars: Sequence[tuple[float, float, float]] = ()
    """The left, width and height of each."""


class Graph(NamedTuple):
    width: int
    height: int
    corners: dict[str, tuple[int, int]]
    edges: list[str]
    """As SVG paths."""


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 or value % 1 == 0 else f"{value:.3g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def histogram(title: str, values: Sequence[float]) -> Chart:
    """The last bin takes the highest hundredth, so that one outlier does not flatten the rest."""
    low, high = min(values), float(np.quantile(values, 0.99, method="higher"))
    whole = all(float(value).is_integer() for value in values)
    step = -(-(high - low + 1) // BINS) if whole else (high - low) / BINS or 1
    counts = np.bincount(((np.minimum(values, high) - low) // step).astype(int))
    width = CHART_WIDTH / len(counts)
    bars = [(n * width, width, CHART_HEIGHT * c / counts.max()) for n, c in enumerate(counts) if c]
    ends = (number(low), number(high) + "+" * (max(values) > high))
    return Chart(title, ends, ("0", number(counts.max())), bars=bars)


def curve(title: str, points: Sequence[tuple[int, float]]) -> Chart:
    shown = np.array(sorted(points))[
        np.unique(np.linspace(0, len(points) - 1, MOST_POINTS, dtype=int))
    ]
    low, high = shown.min(0), shown.max(0)
    placed = (shown - low) / np.where(high > low, high - low, 1) * (CHART_WIDTH, -CHART_HEIGHT)
    line = " ".join(f"{x:.1f},{CHART_HEIGHT + y:.1f}" for x, y in placed)
    steps = (f"step {number(low[0])}", number(high[0]))
    return Chart(title, steps, (number(low[1]), number(high[1])), line)


def graph(needs: Mapping[str, Sequence[str]]) -> Graph:
    """Steps come after those that they need, and stand in the column after the last of them."""
    columns: dict[str, int] = {}
    heights, corners = Counter[int](), {}
    for name, earlier in needs.items():
        column = columns[name] = 1 + max((columns[own] for own in earlier), default=-1)
        corners[name] = (
            column * (NODE_WIDTH + COLUMN_GAP),
            heights[column] * (NODE_HEIGHT + ROW_GAP),
        )
        heights[column] += 1
    edges = [
        _edge(corners[own], corners[name]) for name, earlier in needs.items() for own in earlier
    ]
    width, height = (max(own) for own in zip(*corners.values(), strict=True))
    return Graph(width + NODE_WIDTH, height + NODE_HEIGHT + ROW_GAP, corners, edges)


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    """One that skips a column runs in the gap below the row that it starts from."""
    x, y, x_end, y_end = (
        start[0] + NODE_WIDTH,
        start[1] + NODE_HEIGHT / 2,
        end[0],
        end[1] + NODE_HEIGHT / 2,
    )
    bend = COLUMN_GAP / 2
    if x_end - x <= COLUMN_GAP:
        return f"M{x},{y} C{x + bend},{y} {x + bend},{y_end} {x_end},{y_end}"
    lane = y + (NODE_HEIGHT + ROW_GAP) / 2
    return (
        f"M{x},{y} C{x + bend},{y} {x + bend},{lane} {x + COLUMN_GAP},{lane} H{x_end - COLUMN_GAP} "
        f"C{x_end - bend},{lane} {x_end - bend},{y_end} {x_end},{y_end}"
    )
