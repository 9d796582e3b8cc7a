"""Tells which layout a source has."""

from collections.abc import Sequence

from cluster.listing import File
from stages.errors import SettingsError
from stages.sources.coco import Coco, is_coco
from stages.sources.entry import Wanted
from stages.sources.files import IMAGE_SUFFIXES, TABLE_SUFFIXES, TAR_SUFFIXES, stem, suffix
from stages.sources.folders import PAPERWORK, Folder
from stages.sources.image_tables import Tables
from stages.sources.source import Source
from stages.sources.tars import Tars


def open_source(files: Sequence[File], wanted: Wanted) -> Source:
    suffixes = [suffix(file.name) for file in files]

    def having(endings: frozenset[str]) -> list[File]:
        return [file for file, ending in zip(files, suffixes, strict=True) if ending in endings]

    images, tars = having(IMAGE_SUFFIXES), having(TAR_SUFFIXES)
    tables = [file for file in having(TABLE_SUFFIXES) if stem(file.name).lower() not in PAPERWORK]
    if tars and len(tars) >= len(images):
        return Tars(tars, wanted)
    if images:
        # Such a table describes the images beside it, but labels.txt only names their classes.
        names = ("metadata", f"{wanted.text}s")
        tables = [f for f in tables if stem(f.name).lower() in names and f.name != "labels.txt"]
        if not tables:
            return Folder.of(files, wanted)
    if not tables:
        raise SettingsError(
            f"There is no image, tar or table here, only files such as {files[0].name}. "
            f"Tables end in {', '.join(sorted(TABLE_SUFFIXES))}.",
            "source",
        )
    return (Coco if is_coco(tables[0]) else Tables)(tables, wanted)
