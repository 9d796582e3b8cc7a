"""The record of each move of the alias, and of each refusal to move it."""

import time

from pydantic import Field

from pipeline.results import Decision
from pipeline.spec import Pipeline
from stages.output import Record, overwrite, read_records


class Decided(Record):
    decision: Decision
    at: float = Field(default_factory=time.time)


def record(pipeline: Pipeline, key: str, decision: Decision) -> None:
    overwrite(pipeline.storage, _path(pipeline, key), Decided(decision=decision))


def recall(pipeline: Pipeline, key: str) -> Decision | None:
    found = read_records(pipeline.storage, Decided, [_path(pipeline, key)])
    return next((own.decision for own in found.values()), None)


def _path(pipeline: Pipeline, key: str) -> str:
    return f"decisions/{pipeline.name_digest}/{key}.json"
