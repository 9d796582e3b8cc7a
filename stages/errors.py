import difflib
from collections.abc import Iterable

from cluster.errors import Failure


class SettingsError(Failure):
    """The request is wrong. `setting` names the key at fault, so that its line can be shown."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class Rejected(Exception):
    """One sample is unusable. If the fault is `passing`, a later attempt may succeed."""

    def __init__(self, reason: str, detail: object = "", passing: bool = False) -> None:
        super().__init__(reason, str(detail), passing)
        self.reason = reason
        self.detail = str(detail)[:300]
        self.passing = passing

    @property
    def summary(self) -> str:
        return ": ".join(filter(None, (self.reason, self.detail)))


def suggest(name: str, choices: Iterable[str]) -> str:
    """The remedy for a wrong name: the nearest valid one, or else all of them."""
    valid = list(choices)
    if nearest := difflib.get_close_matches(name.lower(), valid, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(valid)}."
