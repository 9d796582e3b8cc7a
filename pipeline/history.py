"""The root's own record of each run: which results it used, under which names."""

import json
import posixpath
import time
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from cluster.storage import Storage
from pipeline.leases import Lease
from pipeline.manifests import Recipe
from pipeline.quiet import redact
from pipeline.results import StepResult
from pipeline.spec import Pipeline, Step
from stages.hashing import digest
from stages.output import Output, Record, overwrite, read_records
from stages.settings import Location, Reference

FOLDER = "runs"


class StepRecord(BaseModel):
    stage: str
    produces: str
    needs: list[str]
    sources: list[str]
    settings: dict[str, Any]
    deciding: dict[str, Any] = {}
    """The settings that affect its result. One that names files has a digest of their content."""
    data: str = ""
    """A digest of the datasets that it was scored or validated on."""
    identity: str = ""
    status: Literal["running", "ran", "cached", "failed", "skipped"] = "skipped"
    run_id: str | None = None
    digest: str | None = None
    sharing: int = 1
    """Among how many variants the cores were divided, on which a model's rounding depends."""
    seconds: float = 0
    metrics: dict[str, int | float] = {}

    @property
    def stores_samples(self) -> bool:
        """Whether it brings them into the root, and does not take them from another step."""
        return self.produces == "dataset" and (self.stage == "ingest" or not self.needs)


class RunRecord(Record):
    pipeline: str
    tracking: str
    lease: str
    started: float
    folder: str = ""
    run_id: str | None = None
    varied: dict[str, Any] = Field({})
    steps: dict[str, StepRecord]

    @property
    def identities(self) -> dict[str, str]:
        return {name: step.identity for name, step in self.steps.items() if step.identity}

    def leading_to(self, step: str) -> list[str]:
        names = [step]
        for name in names:  # It grows meanwhile.
            names += [own for own in self.steps[name].needs if own not in names]
        return names

    def belongs_to(self, pipeline: Pipeline) -> bool:
        return (self.pipeline, self.tracking) == (pipeline.name, pipeline.tracking_digest)


class Journal:
    """One run's record, written before each step looks at the root, so that `gc` spares it."""

    def __init__(self, pipeline: Pipeline, lease: Lease) -> None:
        self._pipeline = pipeline
        self._record = RunRecord(
            pipeline=pipeline.name,
            tracking=lease.tracking,
            lease=lease.token,
            started=time.time(),
            folder=str(pipeline.folder),
            varied=_redacted(pipeline.varied),
            steps={},
        )
        self._path = f"{_folder(pipeline)}/{self._record.started * 1000:014.0f}-{lease.token}.json"

    def begin(self, step: Step, recipe: Recipe, inputs: Mapping[str, Output], sharing: int) -> None:
        learnt = "from" if step.stage.produces == "model" else "train"
        given = [(key, inputs[ref.step], ref.part) for key, ref in step.stage.values_of(Reference)]
        data = [[key, x.digest_of(part)] for key, x, part in given if x.subsets and key != learnt]
        deciding = {key: x for key, x in step.settings.items() if key in recipe.settings}
        contents = digest(recipe.sources)[:8]
        for key, location in step.stage.values_of(Location):
            deciding[key] = step.pinned.get(key) or f"{posixpath.basename(location)} ({contents})"
        deciding["stage"] = f"{recipe.stage} {recipe.revision}"
        facts = {"identity": recipe.identity, "data": digest(data), "sharing": sharing}
        self._note(step, status="running", deciding=_redacted(deciding), **facts)
        overwrite(self._pipeline.storage, self._path, self._record)

    def end(self, step: Step, result: StepResult, seconds: float) -> None:
        facts = {name: getattr(result, name) for name in ("status", "run_id", "metrics", "digest")}
        self._note(step, seconds=seconds, **facts)

    def _note(self, step: Step, **facts: object) -> None:
        known = self._record.steps.get(step.name) or StepRecord(
            stage=step.stage_name,
            produces=step.stage.produces,
            needs=step.needs,
            sources=[redact(location) for _, location in step.stage.values_of(Location)],
            settings=_redacted(step.chosen),
        )
        self._record.steps[step.name] = known.model_copy(update=facts)

    def repeated_run(self) -> str | None:
        """The id of a run that came to the same results: the last one, or for a variant any."""
        storage, record = self._pipeline.storage, self._record
        if any(step.status != "cached" for step in record.steps.values()):
            return None
        paths = [path for path in storage.records(_folder(self._pipeline)) if path < self._path]
        earlier = read_records(storage, RunRecord, paths if record.varied else paths[-1:])
        for run in earlier.values():
            done = {name: own.identity for name, own in run.steps.items() if own.digest}
            if (
                run.run_id
                and run.varied == record.varied
                and record.identities.items() <= done.items()
            ):
                return run.run_id
        return None

    def close(self, run_id: str | None) -> None:
        overwrite(
            self._pipeline.storage, self._path, self._record.model_copy(update={"run_id": run_id})
        )

    def discard(self) -> None:
        self._pipeline.storage.remove(self._path)


def _redacted(settings: Mapping[str, object]) -> dict[str, Any]:
    return json.loads(redact(json.dumps(settings)))


def all_runs(storage: Storage) -> list[RunRecord]:
    """Of every pipeline in the root, oldest first."""
    paths = [path for path in storage.walk(FOLDER) if path.endswith(".json")]
    return sorted(read_records(storage, RunRecord, paths).values(), key=lambda run: run.started)


def runs_of(pipeline: Pipeline) -> list[RunRecord]:
    """Oldest first."""
    paths = pipeline.storage.records(_folder(pipeline))
    return list(read_records(pipeline.storage, RunRecord, paths).values())


def latest_steps(pipeline: Pipeline) -> dict[str, StepRecord]:
    """What each of the file's steps was when it last had a result."""
    steps = ((name, step) for run in runs_of(pipeline) for name, step in run.steps.items())
    done = {name: step for name, step in steps if step.status in ("ran", "cached")}
    return {name: done[name] for name in pipeline.steps if name in done}


def _folder(pipeline: Pipeline) -> str:
    return f"{FOLDER}/{pipeline.name_digest}"
