"""The `ocr` stage."""

from typing import ClassVar

from pydantic import Field

from cluster.listing import File
from stages.errors import SettingsError
from stages.ocr.settings import PageLimits, ReadingSettings
from stages.output import Output
from stages.settings import Location
from stages.shards.splits import DEFAULT_SPLITS, Splits
from stages.sources.files import suffix
from stages.sources.folders import NEVER_IMAGES, is_paperwork
from stages.stage import Context, Kind, Stage, files_at

ANNOTATION_SUFFIXES = ("json", "txt", "csv")


class Ocr(ReadingSettings, PageLimits, Stage):
    """Stores each page of PDFs and scans, with its words, lines and regions in reading order."""

    produces: ClassVar[Kind] = "dataset"
    incidental = frozenset({"shard_size"})
    gives_pages = True

    source: Location
    """PDFs, TIFFs and other images: a file, folder, glob, brace pattern or fsspec URL. Subfolders
    give their names as labels."""
    annotations: Location | None = None
    """In place of OCR: a file named as each image, in FUNSD's JSON or as ICDAR's lines of text."""
    splits: Splits | None = None
    """The share of each split, by document. By default train 0.8, val 0.1 and test 0.1."""
    max_rejected: float = Field(0.5, ge=0, le=1)
    """The step fails if a larger share of its pages is rejected."""
    shard_size: int = Field(200, ge=1, le=10_000)
    """The most pages in one tar. Small jobs get smaller ones, to keep every core busy."""

    def source_files(self) -> dict[str, list[File]]:
        listed = files_at(self.source, "source")
        documents = [
            f for f in listed if suffix(f.name) not in NEVER_IMAGES and not is_paperwork(f)
        ]
        if not documents:
            message = f"There is no PDF or image here, only files such as {listed[0].name}."
            raise SettingsError(message, "source")
        if not self.annotations:
            return {"source": documents}
        listed = files_at(self.annotations, "annotations")
        if annotations := [file for file in listed if suffix(file.name) in ANNOTATION_SUFFIXES]:
            return {"source": documents, "annotations": annotations}
        raise SettingsError("There is no .json, .txt or .csv file here.", "annotations")

    def split_names(self) -> list[str]:
        return list(self.splits or DEFAULT_SPLITS)

    def stores_shards(self) -> bool:
        return True

    def run(self, context: Context) -> Output:
        from stages.ocr.build import build_pages

        return build_pages(context, self)
