"""Reads a file that maps class ids to names."""

import json
import re

from cluster.listing import File
from stages.errors import SettingsError
from stages.sources.entry import as_texts
from stages.sources.files import is_text, open_text, suffix
from stages.sources.tables import NOT_UTF8, open_table, plain_name

ID_COLUMNS = ("id", "classid", "labelid", "categoryid", "wnid", "synset", "index", "labelname")
NAME_COLUMNS = ("name", "displayname", "classname", "words", "description", "class", "label")
ID = re.compile(r"[a-z]?\d+|/m/\w+")
ID_THEN_NAME = re.compile(r"(\S+?)\s*[\t,;:= ]\s*(\S.*)")


def read_names(file: File) -> dict[str, str]:
    """Takes JSON, a table, lines of an id and a name, or lines of names numbered from 0."""
    with open_text(file) as text:
        content = "" if suffix(file.name) == "parquet" else text.read()
    try:
        if not is_text(content):
            raise ValueError(f"it {NOT_UTF8}")
        if suffix(file.name) == "json":
            names = _from_json(json.loads(content))
        elif suffix(file.name) in ("csv", "tsv", "jsonl", "parquet"):
            names = _from_table(file)
        else:
            names = _from_lines(content.strip().splitlines())
        if not names:
            raise ValueError("it names no class")
    except (ValueError, SettingsError) as error:
        raise SettingsError(f"{file.name} does not map ids to names: {error}", "names") from error
    return names


def _from_json(document: object) -> dict[str, str]:
    if isinstance(document, dict):
        document = document.get("id2label", document.get("categories", document))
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
    known = {plain_name(column): column for column in table.columns}
    name = next((known[name] for name in NAME_COLUMNS if name in known), table.columns[-1])
    others = [column for column in table.columns if column != name]
    identifier = next((known[key] for key in ID_COLUMNS if key in known), others and others[0])
    if not others and plain_name(name) not in NAME_COLUMNS:
        raise ValueError("a single column needs the header `name`, or the ending .txt")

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
    pairs = [pair for pair in map(ID_THEN_NAME.fullmatch, lines) if pair]
    numbered = [pair for pair in pairs if ID.fullmatch(pair[1]) or "\t" in pair[0]]
    if len(numbered) > len(lines) / 2:
        return {pair[1]: pair[2] for pair in numbered}
    return {str(number): line for number, line in enumerate(lines)}
