"""A model card: what a model is, what it learnt from and how it scored."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pipeline.quiet import redact
from pipeline.spec import Pipeline, Step
from stages.output import Output
from stages.settings import Location, Reference
from stages.stage import DATA_KINDS


def scorers_of(pipeline: Pipeline, model: Step) -> list[Step]:
    """A step that fine-tunes a model scores the copy that it makes, not the original."""
    scoring = [step for step in pipeline.steps.values() if step.stage.produces == "scores"]
    given = [
        step for step in scoring if model.name in step.needs and not step.stage.gives_a_model()
    ]
    return [model] if model in scoring else given


def model_card(pipeline: Pipeline, model: Step, outputs: Mapping[str, Output]) -> str:
    earlier = pipeline.until(model.name)
    scores = [
        (
            step.name,
            ", ".join(ref for key, ref in step.stage.values_of(Reference) if key == "from"),
            name,
            value,
        )
        for step in scorers_of(pipeline, model)
        if step.name in outputs
        for name, value in outputs[step.name].metrics.items()
    ]
    settings = [(f"{step.name}.{key}", x) for step in earlier for key, x in step.chosen.items()]
    sections = {
        "Scores": _table(["Step", "On", "Metric", "Value"], scores) or "It has not been scored.",
        "Data": _table(["Step", "Stage", "From", "Samples", "Digest"], _data(earlier, outputs)),
        "Settings": _table(["Setting", "Value"], settings),
        "Training": _table(["Metric", "Value"], outputs[model.name].metrics.items()),
    }
    made = f"Made by Shardmill. Its digest is `{outputs[model.name].digest}`."
    head = f"# {_cell(pipeline.name)}: {model.name}\n\n{made}\n"
    return redact(head + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items()))


def _data(steps: Sequence[Step], outputs: Mapping[str, Output]) -> Iterator[Sequence[object]]:
    for step in steps:
        if step.stage.produces in DATA_KINDS:
            output = outputs[step.name]
            origins = [
                own
                for _, own in (*step.stage.values_of(Location), *step.stage.values_of(Reference))
            ]
            count = output.metrics.get("samples", output.metrics.get("links"))
            yield step.name, step.stage_name, ", ".join(origins), count, output.digest


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in rows]
    head = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    return "\n".join(head + lines) if lines else ""


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r"[\\|<>\[\]*`]", r"\\\g<0>", " ".join(text.split()))
