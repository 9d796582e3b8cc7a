"""The `crawl` stage."""

from typing import ClassVar

from pydantic import Field

from cluster.listing import File
from stages.fetch.settings import OPT_OUTS
from stages.output import Output
from stages.settings import Location, Words
from stages.stage import Context, Kind, Stage, files_at


class Crawl(Stage):
    """Lists the images of archived or saved pages with their alt-text, and requests none."""

    produces: ClassVar[Kind] = "links"

    source: Location
    """WARC, WAT or HTML files, or a Common Crawl paths list such as `wat.paths.gz`."""
    paths_base: Location | None = None
    """Where a paths list's lines start from, such as `s3://commoncrawl`. By default its folder."""
    base_url: str | None = Field(None, pattern=r"^https?://")
    """The address of the folder of saved pages. By default each page's own record of it."""
    min_size: int = Field(16, ge=0)
    """An image whose tag gives a smaller width or height is dropped as a spacer."""
    opt_outs: Words = OPT_OUTS
    """The robots directives that drop a page or an archived image. `[]` ignores them."""

    def source_files(self) -> dict[str, list[File]]:
        from stages.crawl.inputs import crawl_files

        return crawl_files(files_at(self.source, "source"), self.paths_base)

    def run(self, context: Context) -> Output:
        from stages.crawl.build import build_links

        return build_links(context, self)
