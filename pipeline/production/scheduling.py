"""`schedule`: retrains when it is due."""

import json
import os
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from pipeline.leases import claiming
from pipeline.loading import Overrides, load
from pipeline.production.retraining import retrain
from pipeline.production.settings import Schedule
from pipeline.production.ticks import Tick, last_due, latest_ticks, save
from pipeline.quiet import redact
from pipeline.spec import Pipeline
from stages.errors import SettingsError
from stages.settings import expand_variables

SHOWN_TICKS, LONGEST_SLEEP_SECONDS, WEBHOOK_SECONDS = 5, 30, 20


@dataclass(frozen=True)
class Status:
    ticks: list[Tick]
    """The latest, oldest first."""
    next: datetime
    """In the past if one is due."""


def schedule_status(
    file: str | os.PathLike[str], *, overrides: Overrides | None = None, now: datetime | None = None
) -> Status:
    pipeline, now = load(file, overrides), now or datetime.now(UTC)
    schedule, ticks = _schedule_of(pipeline), latest_ticks(pipeline, SHOWN_TICKS)
    return Status(ticks, _due(schedule, ticks, now) or schedule.next_after(now))


def tick(
    file: str | os.PathLike[str],
    *,
    overrides: Overrides | None = None,
    address: str | None = None,
    now: datetime | None = None,
    quiet: bool = False,
) -> Tick | None:
    """Does what is due. None if nothing is, or if another scheduler is at work."""
    pipeline, now = load(file, overrides), now or datetime.now(UTC)
    schedule = _schedule_of(pipeline)
    webhook = _webhook_of(schedule)
    if not _due(schedule, latest_ticks(pipeline, 1), now):
        return None
    with claiming(pipeline, "schedule", wait=False) as is_ours:
        ticks = latest_ticks(pipeline, 1)
        if not is_ours or not (due := _due(schedule, ticks, now)):
            return None
        trained = ticks[-1].trained if ticks else None
        done = save(pipeline, Tick(due=due, outcome="running", trained=trained))
        try:
            done = retrain(file, overrides or {}, done, address, quiet)
        except Exception as error:  # Unattended, even a missing source must be told.
            done = done.ended("failed", redact(str(error) or repr(error)))
        if done.outcome == "failed" and webhook:
            done = done.ended("failed", done.detail + _notify(webhook, pipeline, done))
        return save(pipeline, done)


def schedule(
    file: str | os.PathLike[str],
    *,
    overrides: Overrides | None = None,
    address: str | None = None,
    tell: Callable[[str], None] = print,
) -> None:
    """Ticks until it is interrupted. The file is read anew each time."""
    due = schedule_status(file, overrides=overrides).next
    tell(f"The next run is due at {due:%Y-%m-%d %H:%M %Z}.")
    while True:
        try:
            if done := tick(file, overrides=overrides, address=address):
                tell(str(done))
        except Exception as error:  # A file that is being edited, or a store that is down.
            tell(redact(f"Trying again shortly: {error}"))
        time.sleep(LONGEST_SLEEP_SECONDS - time.time() % LONGEST_SLEEP_SECONDS)


def _schedule_of(pipeline: Pipeline) -> Schedule:
    if not pipeline.schedule:
        raise SettingsError('The file has no schedule; add one, such as schedule: "0 3 * * 1".')
    return pipeline.schedule


def _webhook_of(schedule: Schedule) -> str:
    try:
        return expand_variables(schedule.webhook or "")
    except ValueError as error:
        raise SettingsError(f"schedule.webhook: {error}.") from None


def _due(schedule: Schedule, ticks: list[Tick], now: datetime) -> datetime | None:
    """One that was cut short is due again."""
    due = last_due(schedule, now)
    is_open = due and ticks and (ticks[-1].due < due or ticks[-1].outcome == "running")
    return due if is_open or not ticks else None


def _notify(webhook: str, pipeline: Pipeline, failed: Tick) -> str:
    """Returns what to add to the tick's detail. The URL may be a secret, and is never in it."""
    body = {"text": f"{pipeline.name}: {failed}", "pipeline": pipeline.name}
    body |= failed.model_dump(mode="json", include={"due", "detail", "run_id"})
    try:
        request = urllib.request.Request(
            webhook, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=WEBHOOK_SECONDS).close()
    except (OSError, ValueError) as error:
        return f"\nThe webhook failed too, with {type(error).__name__}."
    return ""
