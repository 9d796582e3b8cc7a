"""Reads a file that maps class ids to names."""

import json
import re

import yaml

from cluster.listing import File
from stages.errors import SettingsError
from stages.sources.entry import as_texts
from stages.sources.files import is_text, open_text, suffix
from stages.sources.tables import NOT_UTF8, open_table, plain_name

ID_COLUMNS = ("id", "classid", "labelid", "categoryid", "wnid", "synset", "index", "labelname")
NAME_COLUMNS = (
    "name",
    "displayname",
    "classname",
    "category",
    "class",
    "label",
    "words",
    "description",
)
ID = re.compile(r"[a-z]?\d+|/m/\w+")
NAME_THEN_ID = re.compile(r"(\S.*?)\s*[\t,;:= ]\s*(\d+)")
ID_THEN_NAME = re.compile(r"(\S+?)\s*[\t,;:= ]\s*(\S.*)")


def read_names(file: File) -> dict[str, str]:
    """Takes JSON, YAML, a table, lines of an id and a name, or lines of names numbered from 0."""
    with open_text(file) as text:
        content = "" if suffix(file.name) == "parquet" else text.read()
    try:
        if not is_text(content):
            raise ValueError(f"it {NOT_UTF8}")
        if suffix(file.name) == "json":
            names = _from_json(json.loads(content))
        elif suffix(file.name) in ("yaml", "yml"):
            names = _from_json(yaml.load(content, yaml.BaseLoader))
        elif suffix(file.name) in ("csv", "tsv", "jsonl", "parquet"):
            names = _from_table(file)
        else:
            names = _from_lines(content.strip().splitlines())
        if not names:
            raise ValueError("it names no class")
    except (ValueError, SettingsError, yaml.YAMLError) as error:
        raise SettingsError(f"{file.name} does not map ids to names: {error}", "names") from error
    return names


def _from_json(document: object) -> dict[str, str]:
    if isinstance(document, dict):
        document = next(
            (document[key] for key in ("id2label", "categories", "names") if key in document),
            document,
        )
    if not isinstance(document, dict | list):
        raise ValueError("it is neither an object nor a list")
    names = {}
    for key, value in document.items() if isinstance(document, dict) else enumerate(document):
        if isinstance(value, dict):
            key, value = value.get("id", key), value.get("name")
        elif isinstance(value, int):
            key, value = value, key  # torchvision's class_to_idx.
        if texts := as_texts(value):
            if len(texts) == 2 and ID.fullmatch(texts[0]):  # {"0": ["n01440764", "tench"]}
                names[texts.pop(0)] = texts[-1]
            names[str(key)] = texts[0]
    return names


def _from_table(file: File) -> dict[str, str]:
    table = open_table(
        file, ID_COLUMNS + NAME_COLUMNS, lambda cell: bool(ID.fullmatch(cell.strip()))
    )
    sample = table.sample()
    worded = [c for c in table.columns if not all(ID.fullmatch(str(row[c])) for row in sample)]
    known = {plain_name(column): column for column in table.columns}
    named = [known[key] for key in NAME_COLUMNS if known.get(key) in worded]
    if not named and not (table.columns == ["column_1", "column_2"] and worded):
        raise ValueError("give it a header with the columns id and name")
    name = (named or worded[-1:])[0]
    others = [column for column in table.columns if column != name]
    numbered = [known[key] for key in ID_COLUMNS if known.get(key) in others]
    identifier = next(iter(numbered + others), None)

    def mend(cells: list[str], delimiter: str) -> list[str] | None:
        return [cells[0], delimiter.join(cells[1:])] if table.columns[1:] == [name] else None

    names = {}
    for number, (line, cells, error) in enumerate(table.rows(table.columns, mend)):
        if error:
            raise ValueError(f"line {line}: {error}")
        if texts := as_texts(cells[name]):
            names["".join(as_texts(cells[identifier])) if identifier else str(number)] = texts[0]
    return names


def _from_lines(lines: list[str]) -> dict[str, str]:
    lines = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    if lines and plain_name(lines[0]) in NAME_COLUMNS:
        del lines[0]
    pairs = [pair for pair in map(ID_THEN_NAME.fullmatch, lines) if pair]
    numbered = [pair for pair in pairs if ID.fullmatch(pair[1]) or "\t" in pair[0]]
    trailing = {pair[2]: pair[1] for pair in map(NAME_THEN_ID.fullmatch, lines) if pair}
    # Ids that count up, after names that differ: neither "grade 1" nor "Boeing 737" is a pair.
    ids = list(map(int, trailing))
    if len(set(trailing.values())) == len(lines) and ids and max(ids) - min(ids) < len(lines):
        return trailing
    if len(numbered) > len(lines) / 2:
        return {pair[1]: pair[2] for pair in numbered}
    return {str(number): line for number, line in enumerate(lines)}
