"""A YAML file as plain data that remembers where each key was written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from stages.errors import SettingsError

LARGEST_FILE = 1 << 20
MOST_VALUES = 100_000
Keys = tuple[str, ...]


@dataclass
class Document:
    """Every scalar but null stays text, for the settings to convert.

    YAML's own guesses would make `resize_mode: no` a boolean and the step `007` a number.
    """

    name: str
    data: Any = None
    places: dict[Keys, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                content = file.read(LARGEST_FILE + 1)
        except OSError as error:
            raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
        if len(content) > LARGEST_FILE:
            raise SettingsError(f"{path} is over {LARGEST_FILE:,} bytes; is it a pipeline file?")
        return cls.of(str(path), content)

    @classmethod
    def of(cls, name: str, content: bytes) -> Self:
        document = cls(name)
        document.data = document._parse(content, (), None)
        return document

    def set(self, keys: Keys, value: object, place: str) -> None:
        """Text is read as YAML, as it would be in the file."""
        holder = self.data
        for key in keys[:-1]:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder = holder[key]
        self.places[keys] = place
        holder[keys[-1]] = self._parse(value, keys, place) if isinstance(value, str) else value

    def place_of(self, keys: Sequence[object]) -> str:
        """Of the last of the keys that was written down."""
        path = tuple(map(str, keys))
        known = (path[:length] for length in range(len(path), 0, -1))
        return next((self.places[keys] for keys in known if keys in self.places), self.name)

    def error(self, keys: Sequence[object], message: str) -> SettingsError:
        return SettingsError(f"{self.place_of(keys)}: {message}")

    def _parse(self, text: str | bytes, keys: Keys, place: str | None) -> Any:
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            return None if root is None else self._convert(root, keys, place)
        except yaml.MarkedYAMLError as error:
            mark = error.context_mark or error.problem_mark
            where = place or f"{self.name}:{mark.line + 1 if mark else 1}"
            fault = " ".join(filter(None, (error.context, error.problem)))
            remedy = (
                "Indent with spaces, close every bracket, and quote text that holds : * { or }."
            )
            raise SettingsError(f"{where}: this is not YAML: {fault}. {remedy}") from error
        except (yaml.YAMLError, RecursionError) as error:
            fault = (
                "it nests too deeply" if isinstance(error, RecursionError) else "save it as UTF-8"
            )
            raise SettingsError(f"{place or self.name}: this is not YAML; {fault}.") from error

    def _convert(self, node: yaml.Node, keys: Keys, place: str | None) -> Any:
        self.places.setdefault(keys, place or f"{self.name}:{node.start_mark.line + 1}")
        if len(self.places) > MOST_VALUES:
            raise SettingsError(f"{self.name} expands to more than {MOST_VALUES:,} values.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [
                self._convert(item, (*keys, str(i)), place) for i, item in enumerate(node.value)
            ]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = place or f"{self.name}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise SettingsError(f"{where}: a key must be a name; quote text that holds braces.")
            if key.value == "<<":
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._convert(parent, (*keys, "<<"), place)
                    inherited = (merged if isinstance(merged, dict) else {}) | inherited
            elif key.value in own:
                raise SettingsError(f"{where}: {key.value} is given twice; keep one.")
            else:
                self.places[(*keys, key.value)] = where
                own[key.value] = self._convert(value, (*keys, key.value), place)
        return inherited | own
