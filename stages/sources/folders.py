"""A folder of images, with captions in files beside them or with a subfolder for each class."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cluster.listing import File
from cluster.storage import Span, read_all
from stages.batching import batched
from stages.errors import SettingsError
from stages.sources.entry import Entry, Wanted
from stages.sources.files import TABLE_SUFFIXES, stem, suffix
from stages.sources.sidecars import LARGEST_SIDECAR, SIDECAR_SUFFIXES, with_sidecars
from stages.sources.source import Source
from stages.stage import Context

# Any other file is taken for an image, and so is accounted for if it turns out not to be one.
NEVER_IMAGES = TABLE_SUFFIXES | {*SIDECAR_SUFFIXES, "yaml", "yml", "md", "py", "xml", "log"}
PAPERWORK = ("readme", "license", "licence")
SPLIT_FOLDERS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def is_paperwork(file: File) -> bool:
    return posixpath.basename(file.name).lower().removesuffix(".txt") in PAPERWORK


class Folder(Source):
    @classmethod
    def of(cls, files: Sequence[File], wanted: Wanted) -> "Folder":
        ignored = NEVER_IMAGES - set(SIDECAR_SUFFIXES if wanted.text == "caption" else ())
        files = [f for f in files if suffix(f.name) not in ignored and not is_paperwork(f)]
        if wanted.text == "label" and wanted.text_columns:
            raise SettingsError("This folder has no table; leave label_column out.", "label_column")
        if wanted.text == "label":
            _check_class_folders({file.name.rpartition("/")[0] for file in files})
        return cls(files, wanted)

    def has_texts(self) -> bool:
        sidecars = (suffix(file.name) in ("txt", "caption") for file in self.files)
        return bool(self.wanted.text_columns) or any(sidecars)

    def entries(self, context: Context) -> Iterator[Entry]:
        sidecars: defaultdict[str, list[File]] = defaultdict(list)
        images = []
        for file in self.files:
            if suffix(file.name) not in SIDECAR_SUFFIXES:
                images.append(file)
            elif 0 <= file.size <= LARGEST_SIDECAR:
                sidecars[stem(file.name)].append(file)

        for batch in batched(images, 1000):
            own = [
                sidecars.get(stem(image.name), []) + sidecars.get(image.name, []) for image in batch
            ]
            data = read_all([Span(file.url) for files in own for file in files])
            for image, files in zip(batch, own, strict=True):
                labels = class_of(image.name) if self.wanted.text == "label" else []
                entry = Entry(image.name, labels).at(image)
                found = {suffix(file.name): next(data) for file in files}
                yield with_sidecars(entry, found, self.wanted) if found else entry

        paired = {name for image in images for name in (image.name, stem(image.name))}
        for name in sidecars.keys() - paired:
            for file in sidecars[name]:
                if suffix(file.name) != "json":
                    yield Entry(file.name, reason="missing_file", detail="no image has its name")


def class_of(name: str) -> list[str]:
    folders = [part for part in posixpath.dirname(name).split("/") if part not in ("", "images")]
    return [" > ".join(folders)] if folders else []


def _check_class_folders(folders: set[str]) -> None:
    if folders == {""}:
        raise SettingsError(
            "The images are not in class folders. Name the folder above the class folders, "
            "or a table of labels.",
            "source",
        )
    parents = {part for folder in folders for part in folder.split("/")[:-1]}
    splits = {part for part in parents if part.lower() in SPLIT_FOLDERS}
    if len(splits) > 1 or (splits and splits == parents):
        raise SettingsError(
            f"The folders {', '.join(sorted(splits))} are splits, not classes. "
            "Give each its own step.",
            "source",
        )
