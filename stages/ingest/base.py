"""What the stages that store images have in common."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, model_validator

from cluster.listing import File
from stages.errors import SettingsError
from stages.fetch.settings import PACE, FetchSettings
from stages.hashing import digest
from stages.images.settings import PixelSettings, SizeLimits
from stages.settings import Location, Reference, Words
from stages.shards.splits import DEFAULT_SPLITS, Splits, split_of
from stages.sources.entry import Wanted
from stages.stage import Kind, Stage, files_at

if TYPE_CHECKING:
    from stages.shards.index import Row
    from stages.sources.source import Source


class ImageStage(PixelSettings, SizeLimits, FetchSettings, Stage):
    produces: ClassVar[Kind] = "dataset"
    incidental = PACE | {"shard_size"}
    gives_pages = False

    source: Location | None = None
    """A file, folder, glob, brace pattern or fsspec URL."""
    from_: Reference | None = Field(None, alias="from")
    """An earlier step."""
    images: Location | None = None
    """The folder that a table's or COCO file's paths start from. By default it is looked for."""
    image_column: str | None = None
    """The column of paths or URLs. By default it is looked for."""
    keep_columns: Words = ()
    """Other columns, or fields of a sample's JSON file, to carry along."""
    version_column: str | None = None
    """A column, such as a date or an ETag, whose change makes an image be fetched again."""
    hash_column: str | None = None
    """A column with each file's MD5, SHA-1, SHA-256 or SHA-512. A file that differs is rejected."""
    blur_column: str | None = None
    """A column of boxes to blur, each `[x0, y0, x1, y1]` as fractions of the upright image."""
    splits: Splits | None = None
    """The share of each split. By default train 0.8, val 0.1 and test 0.1."""
    split_by: str | None = None
    """A column whose equal values stay in one split, such as a product or a patient."""
    split_column: str | None = None
    """A column that names each sample's split, which must be one of `splits`."""
    max_rejected: float = Field(0.5, ge=0, le=1)
    """The step fails if a larger share of its inputs is rejected."""
    shard_size: int = Field(10_000, ge=1, le=1_000_000)
    """The most samples in one tar. Small jobs get smaller ones, to keep every core busy."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.source is None) == (self.from_ is None):
            raise ValueError("give either source or from")
        return self

    @abstractmethod
    def wanted(self) -> Wanted: ...

    def source_files(self) -> dict[str, list[File]]:
        files = {
            setting: files_at(location, setting)
            for setting, location in self.values_of(Location)
            if setting != "images"
        }
        if "source" in files:
            source = self.open_source(files["source"])
            files |= {"source": list(source.files), "images": source.named_images()}
        return files

    def open_source(self, files: Sequence[File]) -> "Source":
        from stages.sources.detect import open_source

        return open_source(files, self.wanted())

    def split_names(self) -> list[str] | None:
        return list(self.splits or DEFAULT_SPLITS)

    def stores_shards(self) -> bool:
        return True

    def used_columns(self) -> list[str]:
        splitting = (self.split_by, self.split_column)
        return list(
            filter(None, (*splitting, self.version_column, self.hash_column, self.blur_column))
        )

    def kept_columns(self) -> Sequence[str]:
        return list(dict.fromkeys([*self.keep_columns, *self.used_columns()]))

    def with_version(self, row: "Row") -> "Row":
        """Extends the row's content by the cells that decide what is stored for it."""
        deciding = ("version_column", "hash_column", "blur_column")
        cells = {key: column_of(row, name, key) for key in deciding if (name := getattr(self, key))}
        cells = {key: cell for key, cell in cells.items() if cell or key == "hash_column"}
        return row._replace(content=f"{row.content}+{digest(cells)}") if cells else row

    def within_limits(self, row: "Row") -> "Row":
        reason = "" if row.reason else self.fault(row.original_width, row.original_height)
        size = f"{row.original_width} x {row.original_height}"
        return row._replace(reason=reason, detail=size) if reason else row

    def with_split(self, row: "Row") -> "Row":
        if self.split_column and not row.reason:
            name = str(column_of(row, self.split_column, "split_column")).strip().lower()
            names = {known.lower(): known for known in self.splits or DEFAULT_SPLITS}
            if name not in names:
                raise SettingsError(
                    f"{row.source} has the split {name!r}; list it in splits.", "split_column"
                )
            return row._replace(split=names[name])
        group = row.key
        if self.split_by and not row.reason:
            value = column_of(row, self.split_by, "split_by")
            group = row.key if value in (None, "") else str(value)
        return row._replace(split=split_of(group, self.splits or DEFAULT_SPLITS))


def column_of(row: "Row", name: str, setting: str) -> object:
    columns = json.loads(row.columns or "{}")
    if name not in columns:
        message = (
            f"The samples have no column {name}; list it under keep_columns where they are read."
        )
        raise SettingsError(message, setting)
    return columns[name]
