"""Names the user's data, and writes its steps as a commented file."""

import json
import os
import posixpath
import re
from collections.abc import Container
from dataclasses import replace
from itertools import count
from pathlib import Path

from cluster.storage import is_local
from pipeline.starter.looking import Holding, holdings_at
from pipeline.starter.steps import OWN_NAMES, Step, steps_for
from stages.errors import SettingsError
from stages.settings import Location

HEADER = "# Run it with `shardmill run`, and see what came of it with `shardmill report`.\n"


def init(*paths: str | os.PathLike[str], file: str | os.PathLike[str] = "pipeline.yaml") -> str:
    """Writes a pipeline file for these folders, tables, shards or archives. Returns its text."""
    target = Path(file).absolute()
    if not paths:
        raise SettingsError("Name your data: a folder, a table of images or URLs, or shards.")
    if target.exists():
        raise SettingsError(f"{file} exists; name another with --file.")
    locations = dict.fromkeys(Location.parse(os.fspath(path), os.getcwd()) for path in paths)
    named: dict[str, Holding] = {}
    for holding in (own for location in locations for own in holdings_at(location)):
        name = _name_for(holding.source, {*OWN_NAMES, *named})
        named[name] = replace(holding, source=_as_seen_from(target.parent, holding.source))
    steps = "\n".join(map(_written, steps_for(named)))
    title = target.stem if target.stem != "pipeline" else target.parent.name or target.stem
    unused = dict.fromkeys(name for own in named.values() for name in own.left_out)
    notes = "".join(
        f"# Not used, since it is not named as a split: {_yaml(own)}\n" for own in unused
    )
    text = f"{HEADER}{notes}name: {_yaml(title)}\nsteps:\n{steps}"
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, encoding="utf-8")
    return text


def _name_for(source: str, taken: Container[str]) -> str:
    words = re.findall(r"[^\W_]+", posixpath.basename(source).partition(".")[0].lower())
    stem = "_".join(words)[:30] if words and "{" not in source else "data"
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(name for name in names if name not in taken)


def _as_seen_from(folder: Path, source: str) -> str:
    is_near = is_local(source) and os.path.commonpath([source, folder]) != os.sep
    return os.path.relpath(source, folder) if is_near else source


def _written(step: Step) -> str:
    lines = (f"    {key}: {_yaml(value)}\n" for key, value in step.settings.items())
    return f"  # {step.why}\n  {_yaml(step.name)}:\n{''.join(lines)}"


def _yaml(value: object) -> str:
    if isinstance(value, list):
        return _yaml(value[0]) if len(value) == 1 else f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_yaml(own)}' for key, own in value.items())}}}"
    is_plain = isinstance(value, str) and re.fullmatch(
        r"(?!null$)[\w./][\w./:-]*(?<!:)", value, re.I
    )
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)
