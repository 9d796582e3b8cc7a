"""The `ingest` stage."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from stages.events import Note
from stages.ingest.base import ImageStage
from stages.ingest.captions import normalise
from stages.output import Output
from stages.settings import Location, Reference, Words
from stages.sources.entry import Wanted
from stages.stage import Context, Kind

if TYPE_CHECKING:
    from stages.shards.index import Row


class Ingest(ImageStage):
    """Stores images with their captions, from tables, folders, COCO files or existing shards."""

    takes: ClassVar[Mapping[str, Kind]] = {"from": "links"}
    gives_labels = False

    source: Location | None = None
    """A table of paths or URLs, a folder with a .txt file beside each image, COCO caption JSON,
    or WebDataset shards. A file, folder, glob, brace pattern or fsspec URL."""
    from_: Reference | None = Field(None, alias="from")
    """In place of `source`: a `crawl` step."""
    caption_column: Words = ()
    """The column or columns of captions. By default they are looked for."""

    def wanted(self) -> Wanted:
        columns = self.caption_column
        return Wanted("caption", columns, self.image_column, self.kept_columns(), self.images)

    def run(self, context: Context) -> Output:
        from stages.ingest.build import build_dataset

        if self.from_:
            from stages.crawl.table import entries_of

            entries, captioned = entries_of(context.storage, context.inputs[self.from_.step]), True
        else:
            source = self.open_source(context.files["source"])
            entries, captioned = source.entries(context), source.has_texts()
        if not captioned:
            context.log(Note("The source has no captions, so the images are stored without any."))
        return build_dataset(context, self, entries, partial(_with_captions, required=captioned))


def _with_captions(row: "Row", texts: Sequence[str], required: bool) -> "Row":
    captions = list(dict.fromkeys(filter(None, map(normalise, texts))))
    if not captions:
        return row._replace(reason="no_caption") if required else row
    originals = (
        [text.encode(errors="replace").decode() for text in texts] if captions != texts else []
    )
    return row._replace(text=captions[0], captions=captions, original_captions=originals)
