"""Reads flags as Python Fire does, since that is how img2dataset's recipes are written."""

import re
from collections.abc import Sequence

from stages.errors import SettingsError
from stages.settings import listed_items


def parse_flags(
    tokens: Sequence[str], names: Sequence[str], lists: Sequence[str]
) -> dict[str, object]:
    """Bare values fill `names` in order. Values stay text, apart from None and the `lists`."""
    flags: dict[str, str] = {}
    bare, waiting = [], list(tokens)
    while waiting:
        if not (token := waiting.pop(0)).startswith("--"):
            bare.append(token)
            continue
        name, equals, value = token[2:].partition("=")
        name = name.replace("-", "_")
        if not equals and waiting and not waiting[0].startswith("--"):
            value = waiting.pop(0)
        elif not equals:
            negated = name not in names and name.removeprefix("no") in names
            name, value = (name[2:], "False") if negated else (name, "True")
        flags[name] = f"{flags[name]},{value}" if name == "allow_hosts" and name in flags else value
    unfilled = [name for name in names if name not in flags]
    if len(bare) > len(unfilled):
        raise SettingsError(f"{bare[-1]} follows no flag.")
    flags |= dict(zip(unfilled, bare, strict=False))
    return {name: _value(text, name in lists) for name, text in flags.items()}


def _value(text: str, is_list: bool) -> object:
    if text == "None":
        return None
    if not is_list:
        return text[1:-1] if re.fullmatch(r"\".*\"|'.*'", text) else text
    return listed_items(text[1:-1] if re.fullmatch(r"\[.*\]|\(.*\)", text) else text)
