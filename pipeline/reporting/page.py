"""`report`: gathers what a run did, renders it, and logs the page to MLflow."""

import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from cluster.storage import Storage
from pipeline.display import summary
from pipeline.experiment import Experiment
from pipeline.history import RunRecord, StepRecord, runs_of
from pipeline.leases import close_abandoned_runs
from pipeline.loading import Overrides, load
from pipeline.manifests import slot_for
from pipeline.previews import REPORTS
from pipeline.quiet import redact
from pipeline.reporting import drawing
from pipeline.reporting.samples import Samples, samples_of
from pipeline.results import StepResult
from pipeline.spec import Pipeline, shown
from pipeline.sweeps.comparing import kept_runs, rankings
from pipeline.upkeep.pending import finish_takedowns
from stages.errors import SettingsError
from stages.events import Artifact
from stages.settings import Location
from stages.shards.dataset import Dataset

if TYPE_CHECKING:
    from mlflow.entities import Run

CURVES = ("loss", "val/", "lr", "grad", "samples_per_second")
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pipeline.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {"number": drawing.number, "duration": drawing.duration, "shown": shown}


class Earlier(NamedTuple):
    step: StepRecord
    when: datetime
    changes: list[str]
    """The settings that differ, of any step."""


@dataclass(frozen=True)
class Section:
    step: StepRecord
    summary: str
    error: str
    samples: Samples | None
    curves: list[drawing.Chart]
    earlier: Earlier | None


def report(
    file: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    run: str | None = None,
    overrides: Overrides | None = None,
) -> str:
    """Describes the pipeline's last run, or the one with the id `run`. Returns where the page is:
    at `output`, or else in the root's `reports` folder."""
    pipeline = load(file, overrides)
    close_abandoned_runs(pipeline)
    finish_takedowns(pipeline)
    runs = runs_of(pipeline)
    while runs and not (runs[-1].run_id and run in (None, runs[-1].run_id)):
        runs.pop()
    if not runs:
        raise SettingsError(f"{pipeline.name} has no finished run {run or 'yet; run it first'}.")
    *earlier, record = runs
    experiment = Experiment.open(pipeline)
    until_then = [own for own in kept_runs(pipeline) if not run or own.started <= record.started]
    sections = {
        name: _section(pipeline, experiment, record, name, earlier) for name in record.steps
    }
    html = TEMPLATES.get_template("page.html").render(
        run=record,
        when=datetime.fromtimestamp(record.started).astimezone(),
        sections=sections,
        graph=drawing.graph({name: step.needs for name, step in record.steps.items()}),
        drawing=drawing,
        rankings=[own for own in rankings(until_then) if len(own.entries) > 1],
    )
    page = redact(html).encode(errors="replace")

    keys = [card.row.key for own in sections.values() if own.samples for card in own.samples.cards]
    if record.run_id and experiment.find_run(record.run_id):
        experiment.log_artifact(record.run_id, Artifact("report.html", page, keys))
    usual = pipeline.local_state / REPORTS / f"{record.run_id}.html"
    url = Location.parse(os.fspath(output or usual), os.getcwd())
    if os.path.isdir(url):
        url = Location(f"{url}/report.html")
    Storage(posixpath.dirname(url)).write(posixpath.basename(url), page)
    return url


def _section(
    pipeline: Pipeline, experiment: Experiment, run: RunRecord, name: str, runs: Sequence[RunRecord]
) -> Section:
    step = run.steps[name]
    done = step.digest and slot_for(pipeline.storage, step.identity).done
    metrics = done.output.metrics if done else step.metrics  # A takedown may have changed them.
    dataset = Dataset(pipeline.storage, done.output) if done and done.output.subsets else None
    tracked = experiment.find_run(step.run_id) if step.run_id else None
    return Section(
        step=step.model_copy(update={"metrics": metrics}),
        summary=summary(StepResult("ran", metrics=metrics)) if metrics else "",
        error=tracked.data.tags.get("shardmill.error", "") if tracked else "",
        samples=None if dataset is None else samples_of(dataset),
        curves=list(_curves(experiment, tracked)) if tracked else [],
        earlier=_earlier(run, name, runs) if step.produces == "scores" else None,
    )


def _curves(experiment: Experiment, run: "Run") -> Iterator[drawing.Chart]:
    keys = (key for key in run.data.metrics if key.startswith(CURVES) or key.endswith("/loss"))
    for key in sorted(keys, key=lambda key: ("loss" not in key, key)):
        history = experiment.client.get_metric_history(run.info.run_id, key)
        points = {point.step: point.value for point in history if math.isfinite(point.value)}
        if len(points) > 1:
            yield drawing.curve(key, list(points.items()))


def _earlier(run: RunRecord, name: str, runs: Sequence[RunRecord]) -> Earlier | None:
    """The last run in which the step had another result."""
    for other in reversed(runs):
        step = other.steps.get(name)
        if step and step.metrics and step.identity != run.steps[name].identity:
            then, now = _settings_of(other), _settings_of(run)
            changes = [
                f"{key}: {shown(then.get(key))} → {shown(now.get(key))}"
                for key in sorted(then.keys() | now.keys())
                if then.get(key) != now.get(key)
            ]
            return Earlier(step, datetime.fromtimestamp(other.started), changes)
    return None


def _settings_of(run: RunRecord) -> dict[str, object]:
    return {
        f"{name}.{key}": x for name, step in run.steps.items() for key, x in step.settings.items()
    }
