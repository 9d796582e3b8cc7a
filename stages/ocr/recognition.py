"""Reads lines of text."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stages.ocr.cuts import Cut
from stages.ocr.detection import Strip
from stages.ocr.geometry import SAME, Matrix
from stages.ocr.networks import Alphabet, Floats, Grey
from stages.shards.pages import Word

COMMON = re.compile("[\0-\u024f\u2010-\u20ac]?")
SURE_LOGIT, STATES_PER_CHUNK = 16, 256
SPACE_CHANCE = 0.2
WHOLLY_READ = 0.85
FILLED_IN = re.compile(r"(?:_|\.{3,})*+(.*?)(?:_|\.{4,}+)*")

Letters = list[tuple[int, str, float]]
"""Each with its state's number and its probability."""


class Reading(NamedTuple):
    words: list[Word]
    confidence: float
    """The mean over the line's characters, lowered if some of its ink gave none."""


class Recogniser:
    def __init__(self, network: Callable[[Grey], Floats], alphabet: Alphabet) -> None:
        self._network = network
        # The blank, the space and the other common characters come first.
        order = sorted((not COMMON.fullmatch(c), c, n) for n, c in enumerate(alphabet.characters))
        rare, self._characters, classes = map(list, zip(*order, strict=True))
        self._common = rare.count(False)
        self._weights_CD = alphabet.weights_DC.T[classes]
        self._biases_C = alphabet.biases_C[classes]

    def read(self, grey: Grey, strips: Sequence[Strip], onto: Matrix = SAME) -> list[Reading]:
        """`onto` leads from the picture to where the boxes are wanted."""
        if not (cuts := [Cut(grey, strip, onto) for strip in strips]):
            return []
        by_width = sorted(cuts, key=lambda cut: cut.pixels.shape)
        states = {cut: self._network(cut.pixels[None])[0].copy() for cut in by_width}
        classes = self._classes(np.concatenate([states[cut] for cut in cuts]))
        ends = list(accumulate(len(states[cut]) for cut in cuts))
        return list(map(self._reading, cuts, np.split(classes, ends[:-1])))

    def _classes(self, states_TD: Floats) -> Floats:
        """Each state's best class, its probability, and the probability of a space.

        The 18,000 rare characters are scored only where no common one, nor the blank, is sure.
        """
        logits_TC = self._logits(states_TD, slice(self._common))
        tops_T, results_T3 = logits_TC.max(1), _best(logits_TC)
        unsure = np.flatnonzero(tops_T < SURE_LOGIT)
        for chunk in np.array_split(unsure, len(unsure) // STATES_PER_CHUNK + 1):
            logits_TC = self._logits(states_TD[chunk], slice(None))
            beaten = logits_TC.argmax(1) >= self._common
            results_T3[chunk[beaten]] = _best(logits_TC[beaten])
        return results_T3

    def _logits(self, states_TD: Floats, classes: slice) -> Floats:
        return states_TD @ self._weights_CD[classes].T + self._biases_C[classes]

    def _reading(self, cut: Cut, classes_T3: Floats) -> Reading:
        runs: list[Letters] = [[]]
        previous = 0
        for state, (best, chance, space) in enumerate(classes_T3.tolist()):
            character = self._characters[int(best)]
            if character.isspace() or (not best and space > SPACE_CHANCE):
                runs.append([])
            elif best and best != previous:
                runs[-1].append((state, character, chance))
            previous = best
        if not (runs := list(filter(None, map(_trimmed, runs)))):
            return Reading([], 0)
        boxes = cut.boxes([(run[0][0], run[-1][0]) for run in runs])
        words = [
            Word("".join(c for _, c, _ in run), box, sum(p for _, _, p in run) / len(run))
            for run, box in zip(runs, boxes, strict=True)
        ]
        states, _, chances = zip(*(letter for run in runs for letter in run), strict=True)
        whole = min(1, cut.share_near(states) / WHOLLY_READ)
        return Reading(words, whole * sum(chances) / len(chances))


def _trimmed(letters: Letters) -> Letters:
    """Without the rules and dotted lines that forms are filled in on."""
    kept = FILLED_IN.fullmatch("".join(character for _, character, _ in letters))
    return letters[slice(*kept.span(1))] if kept else letters


def _best(logits_TC: Floats) -> Floats:
    weights_TC = np.exp((logits_TC - logits_TC.max(1, keepdims=True)).clip(-30))
    totals_T = weights_TC.sum(1)
    return np.column_stack([logits_TC.argmax(1), 1 / totals_T, weights_TC[:, 1] / totals_T])
