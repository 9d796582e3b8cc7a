"""A schedule's state in the root: a record for each time that it came due."""

from datetime import UTC, datetime, timedelta
from typing import Literal, Self

from pydantic import BaseModel

from pipeline.production.settings import Schedule
from pipeline.spec import Pipeline
from stages.output import Record, overwrite, read_records

LOOKING_BACK = [timedelta(minutes=1) * 4**power for power in range(12)]
Outcome = Literal["running", "ran", "unchanged", "waiting", "failed"]


class Training(BaseModel):
    """What the schedule last trained."""

    recipe: str
    """The step's identity without a warm start, so that a new champion alone changes nothing."""
    init: str | None
    model: str
    """Its digest."""


class Tick(Record):
    due: datetime
    outcome: Outcome
    detail: str = ""
    run_id: str | None = None
    trained: Training | None = None

    def ended(self, outcome: Outcome, detail: str, **facts: object) -> Self:
        return self.model_copy(update={"outcome": outcome, "detail": detail, **facts})

    def __str__(self) -> str:
        return f"{self.due:%Y-%m-%d %H:%M %Z}  {self.outcome}  {self.detail}".rstrip()


def last_due(schedule: Schedule, now: datetime) -> datetime | None:
    """Missed times collapse into this one. It is found going forward, which is the direction in
    which a time that the clocks skip or repeat comes exactly once."""
    for span in LOOKING_BACK:
        due, following = None, schedule.next_after(now - span).astimezone(UTC)
        while following <= now:
            due, following = following, schedule.next_after(following).astimezone(UTC)
        if due:
            return due
    return None


def latest_ticks(pipeline: Pipeline, count: int) -> list[Tick]:
    """Oldest first."""
    paths = pipeline.storage.records(_folder(pipeline))[-count:]
    return list(read_records(pipeline.storage, Tick, paths).values())


def save(pipeline: Pipeline, tick: Tick) -> Tick:
    overwrite(pipeline.storage, f"{_folder(pipeline)}/{tick.due:%Y%m%dT%H%M%SZ}.json", tick)
    return tick


def _folder(pipeline: Pipeline) -> str:
    return f"schedules/{pipeline.name_digest}"
