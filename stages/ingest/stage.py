"""The `ingest` stage."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from stages.ingest.base import ImageStage, Names
from stages.ingest.captions import normalise
from stages.output import Output
from stages.settings import Location
from stages.sources.entry import Wanted
from stages.stage import Context

if TYPE_CHECKING:
    from stages.shards.index import Row


class Ingest(ImageStage):
    """Stores images with their captions, from tables, folders, COCO files or existing shards."""

    gives_labels = False

    source: Location
    """A table of paths or URLs, a folder with a .txt file beside each image, COCO caption JSON,
    or WebDataset shards. A file, folder, glob, brace pattern or fsspec URL."""
    caption_column: Names = ()
    """The column or columns of captions. By default they are looked for."""

    def wanted(self) -> Wanted:
        columns = self.caption_column
        return Wanted("caption", columns, self.image_column, self.kept_columns(), self.images)

    def run(self, context: Context) -> Output:
        from stages.ingest.build import build_dataset

        source = self.open_source(context.files["source"])
        describe = partial(_with_captions, required=source.has_texts())
        return build_dataset(context, self, source.entries(context), describe)


def _with_captions(row: "Row", texts: Sequence[str], required: bool) -> "Row":
    captions = list(dict.fromkeys(filter(None, map(normalise, texts))))
    if not captions:
        return row._replace(reason="no_caption") if required else row
    originals = (
        [text.encode(errors="replace").decode() for text in texts] if captions != texts else []
    )
    return row._replace(text=captions[0], captions=captions, original_captions=originals)
