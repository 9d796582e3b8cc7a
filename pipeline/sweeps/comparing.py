"""`compare`: runs side by side, by the settings in which they differ."""

import json
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap

from pipeline.history import RunRecord, runs_of
from pipeline.loading import Overrides
from pipeline.metrics import gain, headlines
from pipeline.spec import Pipeline, shown
from pipeline.sweeps.variants import variants_of
from stages.errors import SettingsError, suggest
from stages.hashing import digest

OF_TRAINING = ("val/loss/caption", "val/loss/contrastive", "seconds_per_step")


@dataclass(frozen=True)
class Figure:
    mean: float
    spread: float | None
    """The standard deviation over seeds, if there are several."""

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + ("" if self.spread is None else f" ± {self.spread:.3f}")


@dataclass(frozen=True)
class Entry:
    settings: dict[str, object]
    """Those in which the table's entries differ. None stands for the default."""
    run_ids: list[str]
    """One for each seed."""
    figures: dict[str, Figure]


@dataclass(frozen=True)
class Ranking:
    """Runs that one step scored on the same data, the best first."""

    step: str
    on: str
    data: str
    """A digest of that data."""
    metric: str
    entries: list[Entry]

    @property
    def title(self) -> str:
        return f"{self.step} on {self.on} ({self.data[:8]}), by {self.metric.partition('/')[2]}"

    @property
    def cells(self) -> list[list[str]]:
        """As a table, with its header."""
        names = list(dict.fromkeys(name for entry in self.entries for name in entry.figures))
        short = [name.removeprefix(f"{self.step}/").removeprefix("retrieval/") for name in names]
        rows = [
            [
                *map(shown, entry.settings.values()),
                *(str(entry.figures.get(name, "")) for name in names),
                str(len(entry.run_ids)),
                entry.run_ids[-1],
            ]
            for entry in self.entries
        ]
        return [[*self.entries[0].settings, *short, "seeds", "latest run"], *rows]


def compare(
    file: str | os.PathLike[str], *, metrics: Sequence[str] = (), overrides: Overrides | None = None
) -> list[Ranking]:
    """A ranking for each scoring step and evaluation set, by the first of the `metrics`.

    Those are named `STEP/NAME` or `NAME`. By default they are the main scores and the costs.
    """
    pipeline = variants_of(file, overrides)[0]
    asked = [metrics] if isinstance(metrics, str) else metrics
    if not (found := rankings(kept_runs(pipeline), asked)):
        raise SettingsError(f"No run of {pipeline.name} has scores yet; it needs an evaluate step.")
    return found


def kept_runs(pipeline: Pipeline) -> list[RunRecord]:
    """Less those that were deleted in MLflow."""
    from pipeline.experiment import Experiment

    deleted = Experiment.open(pipeline).deleted_runs()
    return [run for run in runs_of(pipeline) if run.run_id and run.run_id not in deleted]


def rankings(runs: Sequence[RunRecord], metrics: Sequence[str] = ()) -> list[Ranking]:
    by_validation = bool(metrics) and "val" in re.split("[/_]", metrics[0])
    scored = defaultdict[tuple[str, str], dict[str, RunRecord]](dict)
    for run in runs:
        for name, step in run.steps.items():
            if step.produces == "scores" and step.metrics:
                models = (run.steps[own] for own in run.leading_to(name))
                validated = [own.data for own in models if own.produces == "model"]
                data = digest([step.data, validated]) if by_validation else step.data
                # Of runs with the same settings, seeds included, the last counts.
                scored[name, data][digest(_settings(run, name))] = run
    known = {f"{name}/{key}" for run in runs for name, s in run.steps.items() for key in s.metrics}
    for metric in metrics:
        if not _matching(metric, known):
            raise SettingsError(f"No run has the metric {metric}. {suggest(metric, sorted(known))}")
    return [_ranking(*key, list(own.values()), metrics) for key, own in reversed(scored.items())]


def _ranking(step: str, data: str, runs: Sequence[RunRecord], asked: Sequence[str]) -> Ranking:
    settings = [_settings(run, step) for run in runs]
    figures = [_metrics(run, step) for run in runs]
    keys = sorted({key for own in settings for key in own if not key.endswith(".seed")})
    differing = [key for key in keys if len({json.dumps(own.get(key)) for own in settings}) > 1]
    names = list(dict.fromkeys(name for own in figures for name in own))
    usual = [*(f"{step}/{name}" for name in headlines(runs[-1].steps[step].metrics)), *OF_TRAINING]
    chosen = [name for wanted in asked or usual for name in _matching(wanted, names)] or usual[:1]

    seeds = defaultdict[str, list[int]](list)
    for number, own in enumerate(settings):
        seeds[json.dumps({key: own.get(key) for key in differing})].append(number)

    def entry_for(own: str, numbers: list[int]) -> Entry:
        found = {name: _figure(figures[n].get(name) for n in numbers) for name in chosen}
        ids = [runs[number].run_id or "" for number in numbers]
        return Entry(json.loads(own), ids, {name: x for name, x in found.items() if x})

    def merit(entry: Entry) -> float:
        figure = entry.figures.get(chosen[0])
        return gain(chosen[0].partition("/")[2], figure.mean) if figure else -math.inf

    entries = sorted(starmap(entry_for, seeds.items()), key=merit, reverse=True)
    return Ranking(
        step, shown(runs[-1].steps[step].settings.get("from", "data")), data, chosen[0], entries
    )


def _matching(wanted: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f"/{name}".endswith(f"/{wanted}")]


def _settings(run: RunRecord, step: str) -> dict[str, object]:
    """Of the step and all that it needs. Files count by content, since a path says nothing."""
    settings: dict[str, object] = {}
    for name in run.leading_to(step):
        own = run.steps[name]
        settings |= {f"{name}.{key}": value for key, value in own.deciding.items()}
        if own.stores_samples:  # The same list gives others after a takedown, or on another day.
            settings[f"{name}.samples"] = (own.digest or "")[:8]
    return settings


def _metrics(run: RunRecord, step: str) -> dict[str, float]:
    steps = {name: run.steps[name] for name in run.leading_to(step)}
    return {f"{name}/{key}": x for name, own in steps.items() for key, x in own.metrics.items()}


def _figure(values: Iterable[float | None]) -> Figure | None:
    if not (known := [value for value in values if value is not None]):
        return None
    return Figure(statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None)
