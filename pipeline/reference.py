"""Generates the settings reference and the JSON Schema from the settings themselves."""

import json
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pipeline.loading import PipelineFile
from pipeline.production.settings import Promotion, Schedule
from stages import STAGES
from stages.settings import Settings

INTRODUCTION = """\
# Settings

Generated from the code by `make docs`. For completion in an editor, point its YAML extension at
[pipeline.schema.json](pipeline.schema.json).

A setting marked † does not affect the result, so changing it reruns nothing.
"""


def settings_page() -> str:
    sections = [INTRODUCTION, _section("The file", "", PipelineFile)]
    sections += [_section("`promote`", "", Promotion), _section("`schedule`", "", Schedule)]
    for name, implementation in STAGES.items():
        stage = resolve_name(implementation)
        sections.append(_section(f"`{name}`", f"{stage.__doc__}\n\n", stage))
    return "\n".join(sections)


def json_schema() -> str:
    schema = PipelineFile.model_json_schema()
    steps: list[dict[str, Any]] = []
    for name, implementation in STAGES.items():
        step = resolve_name(implementation).model_json_schema()
        step["properties"] = {key: _as_written(value) for key, value in step["properties"].items()}
        step["properties"]["stage"] = {"const": name}
        steps.append(step | {"required": ["stage", *step.get("required", [])]})
    steps.append({"properties": {"stage": {"pattern": ":"}}, "required": ["stage"]})
    schema["properties"]["steps"] = {"type": "object", "additionalProperties": {"anyOf": steps}}
    schema["properties"]["schedule"]["anyOf"].append({"type": "string"})
    promotion = schema["$defs"]["Promotion"]["properties"]
    promotion["baseline"] = _as_written(promotion["baseline"])
    return json.dumps(schema, indent=1) + "\n"


def _as_written(field: dict[str, Any]) -> dict[str, Any]:
    """A list of one needs no brackets, and equal shares need no numbers."""
    described = {key: field[key] for key in ("description", "default") if key in field}
    if field.get("type") in ("array", "object"):
        short = [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]
        return described | {
            "anyOf": [{k: v for k, v in field.items() if k not in described}, *short]
        }
    return described | {"type": "string"} if "oneOf" in json.dumps(field) else field


def _section(title: str, summary: str, kind: type[Settings]) -> str:
    kind.model_rebuild()
    # A class's own settings first, then those that it inherits.
    names = [name for base in kind.__mro__ for name in vars(base).get("__annotations__", {})]
    rows = []
    for name in dict.fromkeys(name for name in names if name in kind.model_fields):
        field = kind.model_fields[name]
        mark = " †" if name in getattr(kind, "incidental", ()) else ""
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
        default = "" if field.default in (None, (), {}) else default
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        rows.append(f"| `{field.alias or name}`{mark} | {default} | {meaning} |\n")
    return f"## {title}\n\n{summary}| Setting | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    Path(sys.argv[1], "settings.md").write_text(settings_page(), encoding="utf-8")
    Path(sys.argv[1], "pipeline.schema.json").write_text(json_schema(), encoding="utf-8")
