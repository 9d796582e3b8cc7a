"""The types that a stage declares its settings with."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo
from pydantic_core import core_schema


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def taken_from(cls, wider: "Settings") -> Self:
        values = {name: getattr(wider, name) for name in cls.model_fields}
        return cast(Self, cls.model_construct(**values))

    def chosen(self) -> dict[str, Any]:
        """Those that differ from their default, so that a new setting changes no identity."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class _Marked(str):
    """Text that the planner treats specially, and that identities replace with a digest."""

    @classmethod
    def parse(cls, text: str, folder: str) -> Self:
        return cls(text)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        def validate(text: str, info: ValidationInfo) -> str:
            return cls.parse(text, (info.context or {}).get("folder", os.getcwd()))

        return core_schema.with_info_after_validator_function(
            validate, core_schema.str_schema(min_length=1)
        )


class Location(_Marked):
    """Something outside: a path relative to the pipeline file, a pattern or an fsspec URL."""

    @classmethod
    def parse(cls, text: str, folder: str) -> Self:
        text = expand_variables(text).removeprefix("file://")
        if "://" in text:
            return cls(text.rstrip("/"))
        return cls(os.path.normpath(os.path.join(folder, os.path.expanduser(text))))

    @property
    def portable(self) -> str:
        """What stands for it in a step's identity, beside the content of its files."""
        return "files"


class Reference(_Marked):
    """An earlier step, or one split of it as STEP.SPLIT."""

    @property
    def step(self) -> str:
        return self.partition(".")[0]

    @property
    def part(self) -> str | None:
        """The split, if one is named."""
        return self.partition(".")[2] or None


def expand_variables(text: str) -> str:
    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise ValueError(f"the environment variable {match[1]} is not set; set it first")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", value, text)


def leaves(value: object) -> Iterator[object]:
    """Every key and item in nested settings."""
    if isinstance(value, BaseModel):
        value = [item for _, item in value]
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def listed_items(text: str) -> list[str]:
    """The items between a printed list's brackets, which may or may not be quoted."""
    items = re.findall(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]+))\s*(?:,|$)""", text.strip())
    return [double + single + bare.strip() for double, single, bare in items]


def as_list(value: object) -> object:
    """Lets a list of one be written without brackets."""
    return [value] if isinstance(value, str) else value


Words = Annotated[tuple[str, ...], BeforeValidator(as_list)]
