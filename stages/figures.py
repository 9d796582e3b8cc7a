"""Charts, as PNG bytes."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

MOST_NAMED_CLASSES = 40
UNDRAWN = ("step", "data_wait_share", "memory_gb", "minutes_left")


def curves(history: Sequence[Mapping[str, float]]) -> bytes:
    """A panel for each figure that training logged, against the step."""
    names = [name for name in history[-1] if name not in UNDRAWN]
    rows = -(-len(names) // 3)
    figure = Figure((11, 2.8 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 3, number, title=name, xlabel="step")
        points = [point for point in history if name in point]
        axes.plot(
            [p["step"] for p in points], [p[name] for p in points], marker="." * (len(points) < 20)
        )
        axes.grid(alpha=0.3)
    return _png(figure)


def confusion_matrix(counts: NDArray[np.int64], classes: Sequence[str]) -> bytes:
    """Rows are true classes, shaded by the share of the row."""
    side = min(12, 4 + 0.3 * len(classes))
    figure = Figure((side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(classes) <= MOST_NAMED_CLASSES:
        names = [name[:30] for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        for row, column in np.argwhere(counts):
            ink = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=ink, size=7)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
