"""What was found on a page, before it is put in order."""

from collections.abc import Sequence
from typing import NamedTuple

from stages.errors import Rejected
from stages.ocr.geometry import Picture, Run, moved_runs
from stages.shards.pages import Word

MOST_LINES = 5000
# Blurred print gives unsure letters, and a script that the network lacks gives next to none.
NO_READING, MOST_UNKNOWN_SHARE, MOST_UNREAD_SHARE = 0.35, 0.4, 0.9


class Findings(NamedTuple):
    picture: Picture
    """The boxes are in its pixels."""
    runs: Sequence[Run]
    unread: Run
    """Lines, with no text."""
    read_by: str

    def fitted(self, longest: int) -> "Findings":
        if (small := self.picture.levelled(0, longest)) is self.picture:
            return self
        unread, *runs = moved_runs([self.unread, *self.runs], self.picture.onto(small))
        return Findings(small, runs, unread, self.read_by)

    def check(self) -> None:
        if len(self.runs) > MOST_LINES:
            raise Rejected("too_many_lines", f"{len(self.runs):,}")
        if len(self.unread) < 2 or self.read_by != "ocr":
            return
        unread = _length(self.unread)
        unknown = _length([line for line in self.unread if line.confidence < NO_READING])
        whole = unread + sum(map(_length, self.runs))
        if unknown > MOST_UNKNOWN_SHARE * whole or unread > MOST_UNREAD_SHARE * whole:
            detail = "much of it is in a script that OCR does not know, handwritten or too blurred"
            raise Rejected("unreadable_writing", detail)


def _length(words: Sequence[Word]) -> float:
    return sum(max(x1 - x0, y1 - y0) for _, (x0, y0, x1, y1), _ in words)
