"""COCO's JSON: captions, or the categories of the objects in each image."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from cluster.listing import File, look_up
from stages.errors import SettingsError
from stages.sources.entry import Entry, as_columns, as_texts
from stages.sources.files import open_text, stem, suffix
from stages.sources.source import Source
from stages.stage import Context

FIRST_SECTION = re.compile(
    r'\s*\{\s*"((info|licenses|type)"|(images|annotations|categories)"\s*:\s*\[\s*\{)'
)


def is_coco(file: File) -> bool:
    if suffix(file.name) != "json":
        return False
    with open_text(file) as text:
        return FIRST_SECTION.match(text.read(4096)) is not None


class Coco(Source):
    def named_images(self) -> list[File]:
        return look_up({entry.source: entry.url for entry in self._read()})

    def entries(self, context: Context) -> Iterator[Entry]:
        images = {file.name: file for file in context.files["images"]}
        return (entry.at(images[entry.source]) for entry in self._read())

    def _read(self) -> Iterator[Entry]:
        for file in self.files:
            try:
                yield from self._read_one(file)
            except (ValueError, KeyError, TypeError) as error:
                fault = f"it lacks {error}" if isinstance(error, KeyError) else error
                message = f"{file.name} is not COCO JSON with {self.wanted.text}s: {fault}."
                raise SettingsError(message, "source") from error

    def _read_one(self, file: File) -> Iterator[Entry]:
        with open_text(file) as text:
            document = json.load(text)
        texts: defaultdict[object, list[str]] = defaultdict(list)
        if self.wanted.text == "caption":
            for annotation in document["annotations"]:
                texts[annotation["image_id"]] += as_texts(annotation["caption"])
        else:
            names = {category["id"]: category["name"] for category in document["categories"]}
            for annotation in document["annotations"]:
                texts[annotation["image_id"]] += as_texts(names[annotation["category_id"]])
        paths = [str(image["file_name"]).replace("\\", "/") for image in document["images"]]
        folder = self.image_folder(_usual_folders(file), paths)
        for image, path in zip(document["images"], paths, strict=True):
            kept = as_columns({name: image.get(name) for name in self.wanted.keep_columns})
            yield Entry(path, texts[image["id"]], kept, f"{folder}/{path}")


def _usual_folders(file: File) -> list[str]:
    """For annotations/captions_val2017.json: val2017, images/val2017, images, and so on."""
    beside = posixpath.dirname(file.url)
    part = stem(posixpath.basename(file.url)).rpartition("_")[2]
    folders = (beside, posixpath.dirname(beside))
    return [
        folder + below
        for below in (f"/{part}", f"/images/{part}", "/images", "")
        for folder in folders
    ]
