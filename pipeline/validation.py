"""Turns pydantic's complaints into one sentence with a place and a remedy."""

from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pipeline.document import Document, Keys
from pipeline.production.settings import Promotion, Schedule
from stages.errors import suggest
from stages.settings import Settings

AnySettings = TypeVar("AnySettings", bound=Settings)


def keys_of(kind: type[Settings]) -> list[str]:
    return [info.alias or name for name, info in kind.model_fields.items()]


def validate(
    kind: type[AnySettings], fields: object, document: Document, keys: Keys, folder: Path
) -> AnySettings:
    try:
        return kind.model_validate(fields, context={"folder": str(folder)})
    except ValidationError as error:
        # A misspelt key also makes the right one look missing.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        path = (*keys, *faults[0]["loc"])
        raise document.error(path, _explain(faults[0], path, kind)) from None


def _holder_of(path: tuple[str | int, ...], kind: type[Settings]) -> type[Settings]:
    """The settings in which a key stands, if those are nested in the file's own."""
    nested: dict[str, type[Settings]] = {"promote": Promotion, "schedule": Schedule}
    return nested.get(str(path[0]), kind) if len(path) > 1 else kind


def _explain(fault: ErrorDetails, path: tuple[str | int, ...], kind: type[Settings]) -> str:
    names = [key for key in path if isinstance(key, str) and key != "[key]"]
    names = names[1:] if len(names) > 1 and names[0] == "steps" else names
    subject, key = ".".join(names), "".join(names[-1:])
    owner = f"{names[0]}: " if len(names) > 1 else ""
    match fault["type"]:
        case "extra_forbidden":
            return (
                f"{owner}there is no setting {key}. {suggest(key, keys_of(_holder_of(path, kind)))}"
            )
        case "missing":
            return f"{owner}{key} is missing; add it."
        case "value_error":
            message = fault["msg"].removeprefix("Value error, ")
            return f"{subject}{': ' * bool(subject)}{message}{'.' * (message[-1] not in '.?')}"
        case "string_pattern_mismatch" if path[-1] == "[key]":
            return f"{fault['input']!r} is not a name; use letters, digits, _ and -."
    rule = (
        fault["msg"]
        .partition(", unable")[0]
        .replace("dictionary", "mapping")
        .replace("tuple", "list")
    )
    return f"{subject} is {str(fault['input'])[:100]}, but it {rule.partition(' ')[2]}."
