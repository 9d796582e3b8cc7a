"""`report`: gathers what a run did, renders it, and logs the page to MLflow."""

import math
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import jinja2

from cluster.storage import Storage
from pipeline.display import summary
from pipeline.experiment import Experiment
from pipeline.history import RunRecord, StepRecord, runs_of
from pipeline.leases import close_abandoned_runs
from pipeline.loading import Overrides, load
from pipeline.manifests import slot_for
from pipeline.previews import REPORTS
from pipeline.reporting import drawing
from pipeline.reporting.samples import Samples, samples_of
from pipeline.results import StepResult
from pipeline.spec import Pipeline
from pipeline.sweeps.comparing import kept_runs, rankings
from pipeline.upkeep.pending import finish_takedowns
from stages.errors import SettingsError
from stages.events import Artifact
from stages.settings import Location
from stages.shards.dataset import Dataset

CURVES = ("loss", "val/", "lr", "grad", "samples_per_second")
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pipeline.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {"number": drawing.number, "duration": drawing.duration}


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
    page = (
        TEMPLATES.get_template("page.html")
        .render(
            run=record,
            when=datetime.fromtimestamp(record.started).astimezone(),
            sections=sections,
            graph=drawing.graph({name: step.needs for name, step in record.steps.items()}),
            drawing=drawing,
            rankings=[own for own in rankings(until_then) if len(own.entries) > 1],
        )
        .encode(errors="replace")
    )

    shown = [card.row.key for own in sections.values() if own.samples for card in own.samples.cards]
    if record.run_id and experiment.find_run(record.run_id):
        experiment.log_artifact(record.run_id, Artifact("report.html", page, shown))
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
    done = step.status in ("ran", "cached") and slot_for(pipeline.storage, step.identity).done
    metrics = done.output.metrics if done else step.metrics
    tracked = experiment.find_run(step.run_id) if step.run_id else None
    curves = []
    for key in sorted(tracked.data.metrics) if tracked and step.produces != "dataset" else ():
        if key.startswith(CURVES) or key.endswith("/loss"):
            history = experiment.client.get_metric_history(step.run_id or "", key)
            points = {m.step: m.value for m in history[::-1] if math.isfinite(m.value)}
            curves += [drawing.curve(key, list(points.items()))] if len(points) > 1 else []
    return Section(
        step=step.model_copy(update={"metrics": metrics}),
        summary=summary(StepResult("ran", metrics=metrics)) if metrics else "",
        error=tracked.data.tags.get("shardmill.error", "") if tracked else "",
        samples=samples_of(Dataset(pipeline.storage, done.output))
        if done and done.output.subsets
        else None,
        curves=sorted(curves, key=lambda chart: "loss" not in chart.title),
        earlier=_earlier(run, name, runs) if step.produces == "scores" else None,
    )


def _earlier(run: RunRecord, name: str, runs: Sequence[RunRecord]) -> Earlier | None:
    """The last run in which the step had another result."""
    for other in reversed(runs):
        step = other.steps.get(name)
        if step and step.metrics and step.identity != run.steps[name].identity:
            then, now = _settings_of(other), _settings_of(run)
            changes = [
                f"{key}: {then.get(key, 'default')} → {now.get(key, 'default')}"
                for key in sorted(then.keys() | now.keys())
                if then.get(key) != now.get(key)
            ]
            return Earlier(step, datetime.fromtimestamp(other.started), changes)
    return None


def _settings_of(run: RunRecord) -> dict[str, object]:
    return {
        f"{name}.{key}": x for name, step in run.steps.items() for key, x in step.settings.items()
    }
