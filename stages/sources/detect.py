"""Tells which layout a source has."""

import posixpath
from collections.abc import Sequence

from cluster.listing import File
from stages.errors import SettingsError
from stages.sources.coco import Coco, is_coco
from stages.sources.entry import Wanted
from stages.sources.files import IMAGE_SUFFIXES, TABLE_SUFFIXES, TAR_SUFFIXES, stem, suffix
from stages.sources.folders import Folder, is_paperwork
from stages.sources.image_tables import Tables
from stages.sources.source import Source
from stages.sources.tars import Tars


def open_source(files: Sequence[File], wanted: Wanted) -> Source:
    suffixes = [suffix(file.name) for file in files]

    def having(endings: frozenset[str]) -> list[File]:
        return [file for file, ending in zip(files, suffixes, strict=True) if ending in endings]

    images, tars = having(IMAGE_SUFFIXES), having(TAR_SUFFIXES)
    tables = [file for file in having(TABLE_SUFFIXES) if not is_paperwork(file)]
    if tars and len(tars) >= len(images):
        return Tars(tars, wanted)
    if images:
        tables = _descriptions(tables, images, wanted)
        if not tables:
            return Folder.of(files, wanted)
        if not is_coco(tables[0]):
            return Tables([*tables, *images], wanted)
    if not tables:
        raise SettingsError(
            f"There is no image, tar or table here, only files such as {files[0].name}. "
            f"Tables end in {', '.join(sorted(TABLE_SUFFIXES))}.",
            "source",
        )
    return (Coco if is_coco(tables[0]) else Tables)(tables, wanted)


def _descriptions(tables: Sequence[File], images: Sequence[File], wanted: Wanted) -> list[File]:
    """The tables that describe the images beside them, if the folder does not describe itself."""
    stems = {name for image in images for name in (image.name, stem(image.name))}
    sidecars = [file for file in tables if stem(file.name) in stems]
    if wanted.text == "caption" and any(suffix(file.name) == "txt" for file in sidecars):
        return []
    # A labels.txt only names the classes.
    others = [f for f in tables if stem(f.name) not in stems and not f.name.endswith("labels.txt")]
    usual = ("metadata", f"{wanted.text}s")
    named = [file for file in others if stem(posixpath.basename(file.name)).lower() in usual]
    in_classes = wanted.text == "label" and any("/" in image.name for image in images)
    if named or sidecars or (in_classes and not wanted.text_columns):
        return named
    return [file for file in others if suffix(file.name) != "txt"]
