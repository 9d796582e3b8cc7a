"""What a finished step leaves behind."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from cluster.errors import Failure
from cluster.storage import Span, Storage, Stored, read, read_all
from stages.hashing import digest

FORMAT = 1


class Record(BaseModel):
    """A small file, created exclusively and last, whose presence means that work is done."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")

    format: int = FORMAT


AnyRecord = TypeVar("AnyRecord", bound=Record)


def parse(kind: type[AnyRecord], data: bytes) -> AnyRecord:
    fields: dict[str, Any] = from_json(data)
    if fields["format"] > FORMAT:
        raise Failure(f"This data has format {fields['format']}; upgrade Shardmill to read it.")
    return kind.model_validate(fields)


def commit(storage: Storage, path: str, record: AnyRecord) -> AnyRecord:
    """Publishes the record, or adopts the one that another attempt published first."""
    return parse(type(record), storage.create(path, record.model_dump_json().encode()))


def read_records(
    storage: Storage, kind: type[AnyRecord], paths: Sequence[str]
) -> dict[str, AnyRecord]:
    """By path. One that another command removes meanwhile is left out."""
    found = read_all([Span(storage.url(path)) for path in paths], _read_if_there)
    return {path: parse(kind, data) for path, data in zip(paths, found, strict=True) if data}


def _read_if_there(span: Span) -> bytes:
    try:
        return read(span)
    except FileNotFoundError:
        return b""


def overwrite(storage: Storage, path: str, record: Record) -> None:
    """For a record that only one process at a time may write."""
    storage.write(path, record.model_dump_json().encode())


class Subset(BaseModel):
    """The kept samples of a dataset, or of one of its splits."""

    digest: str
    counts: list[int]
    """How many are in each part of the index."""


class Output(BaseModel):
    digest: str
    """Covers the content and nothing about where it lies. Later steps rerun when it changes."""
    metrics: dict[str, int | float] = {}
    files: list[Stored] = []
    """A model's files, or the parts of a dataset's index in order."""
    tars: list[Stored] = []
    tables: list[Stored] = []
    """Beside a dataset's index: a table for people, with a part for each of the index's."""
    stored_with: dict[str, Any] = {}
    """The settings by which a dataset's images or pages were made, which its models inherit."""
    subsets: dict[str, Subset] = {}
    """A dataset's splits by name, with the whole under the empty name."""

    @property
    def stored(self) -> list[Stored]:
        return [*self.files, *self.tables, *self.tars]

    @property
    def folder(self) -> str | None:
        return self.files[0].path.rpartition("/")[0] if self.files else None

    def with_fields(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    def with_metrics(self, **metrics: float) -> Self:
        return self.with_fields(metrics=self.metrics | metrics)

    def digest_of(self, split: str | None) -> str:
        return self.subsets[split].digest if split else self.digest

    def whole_index_digest(self, split: str | None) -> str:
        """Starts as `digest_of`, and also covers the columns and rows which that leaves out."""
        if not self.subsets:  # A model has no index.
            return self.digest
        return self.digest_of(split) + digest([file.sha256 for file in self.files])
