"""What the stages that store images have in common."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BeforeValidator, Field

from cluster.listing import File
from stages.errors import SettingsError
from stages.fetch.settings import FetchSettings
from stages.images.settings import PixelSettings
from stages.settings import Location, as_list
from stages.shards.splits import DEFAULT_SPLITS, Splits, split_of
from stages.sources.entry import Wanted
from stages.stage import Kind, Stage, files_at

if TYPE_CHECKING:
    from stages.shards.index import Row
    from stages.sources.source import Source

Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class ImageStage(FetchSettings, PixelSettings, Stage):
    produces: ClassVar[Kind] = "dataset"
    incidental = frozenset({"shard_size"})

    source: Location | None = None
    """A file, folder, glob, brace pattern or fsspec URL."""
    images: Location | None = None
    """The folder that a table's or COCO file's paths start from. By default it is looked for."""
    image_column: str | None = None
    """The column of paths or URLs. By default it is looked for."""
    keep_columns: Names = ()
    """Other columns, or fields of a sample's JSON file, to carry along."""
    splits: Splits | None = None
    """The share of each split. By default train 0.8, val 0.1 and test 0.1."""
    split_by: str | None = None
    """A column whose equal values stay in one split, such as a product or a patient."""
    max_rejected: float = Field(0.5, ge=0, le=1)
    """The step fails if a larger share of its inputs is rejected."""
    shard_size: int = Field(10_000, ge=1, le=1_000_000)
    """The most samples in one tar. Small jobs get smaller ones, to keep every core busy."""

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

    def kept_columns(self) -> Sequence[str]:
        return list(dict.fromkeys([*self.keep_columns, *filter(None, [self.split_by])]))

    def with_split(self, row: "Row") -> "Row":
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
