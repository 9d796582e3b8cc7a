"""A few bytes that stay nearly the same when a picture is resized or compressed again."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stages.images.decode import Filters, Size, decode

REVISION = 1
SIDE, FREQUENCIES = 32, 17
FINGERPRINT = np.dtype(
    [
        ("coarse", "<u8"),  # The signs of the 64 lowest frequencies.
        ("fine", "<u8", 3),  # Those of the next 192,
        ("contrast", "u1"),  # and their usual strength.
        ("colours", "u1", 12),  # Each quarter's mean.
        ("text", "<u4"),  # Of a page: a hash of its words.
    ]
)
"""That of a near-blank picture is all zero."""
Fingerprints = NDArray[np.void]

COARSE_BITS, COLOUR_LEVELS = 6, 10
FEWEST_FINE_BITS, MOST_FINE_BITS, NOISE = 16, 44, 750
LEAST_DETAIL, INK_LEVELS, LEAST_INK = 2.0, 6, 0.04

_LUMA = np.array([0.299, 0.587, 0.114, 0], np.float32)
_waves = np.cos(np.pi / SIDE * np.outer(np.arange(FREQUENCIES), np.arange(SIDE) + 0.5))
_COSINES = (_waves / np.linalg.norm(_waves, axis=1, keepdims=True)).astype(np.float32)
_LOWEST_FIRST = np.argsort(np.hypot(*np.indices((FREQUENCIES,) * 2)).ravel(), kind="stable")[1:257]
_SQUASHING = Filters("bilinear", "bilinear", squash=True)


def fingerprints(images: Iterable[bytes]) -> Fingerprints:
    pixels = np.stack(
        [decode(data, lambda _: Size(SIDE, SIDE), _SQUASHING).pixels for data in images]
    )
    values = pixels.astype(np.float32)
    grey = values @ _LUMA
    spectrum = (_COSINES @ grey @ _COSINES.T).reshape(len(grey), -1)[:, _LOWEST_FIRST]
    signs = np.packbits(spectrum > 0, axis=1).copy().view("<u8")
    halves = np.repeat(np.eye(2, dtype=np.float32), SIDE // 2, 1) / (SIDE // 2)
    quarters = halves @ (halves @ values.reshape(len(grey), SIDE, -1)).reshape(-1, 2, SIDE, 4)

    found = np.zeros(len(grey), FINGERPRINT)
    found["coarse"], found["fine"] = signs[:, 0], signs[:, 1:]
    found["contrast"] = np.median(np.abs(spectrum[:, 64:]), 1).clip(1, 255)
    found["colours"] = quarters[..., :3].round().reshape(len(grey), -1)
    # Without detail the signs are noise, and a small mark gives the same ones whatever it is.
    background = np.median(grey, (1, 2), keepdims=True)
    ink = (np.abs(grey - background) > INK_LEVELS).mean((1, 2))
    found[(np.median(np.abs(spectrum[:, :64]), 1) < LEAST_DETAIL) | (ink < LEAST_INK)] = 0
    return found


def alike(these: Fingerprints, those: Fingerprints) -> NDArray[np.bool_]:
    colours = np.abs(these["colours"].astype(np.int16) - those["colours"]).max(1, initial=0)
    # Strong frequencies keep their signs, so crisp drawings must agree in more of them.
    contrast = np.maximum(these["contrast"], those["contrast"]).clip(1).astype(float)
    fine_bits = (NOISE / contrast).clip(FEWEST_FINE_BITS, MOST_FINE_BITS)
    return (
        (np.bitwise_count(these["coarse"] ^ those["coarse"]) <= COARSE_BITS)
        & (np.bitwise_count(these["fine"] ^ those["fine"]).sum(1) <= fine_bits)
        & (colours <= COLOUR_LEVELS)
        & (these["text"] == those["text"])
    )
