"""The work of one task: an archive, or a batch of saved pages."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import IO

from cluster.listing import File
from cluster.storage import Storage, Stored, open_stream, unique_name
from stages.crawl.archives import read_archive
from stages.crawl.inputs import is_page
from stages.crawl.links import Harvest, source_of
from stages.crawl.pages import LARGEST_PAGE, read_saved_page
from stages.crawl.stage import Crawl
from stages.hashing import content_of
from stages.output import Record, commit
from stages.shards.blocklist import Blocklist
from stages.shards.tar import TarWriter
from stages.sources.files import open_bytes


class Scan(Record):
    found: Stored
    """JSON: `links` as (url, text, page), and `images` as (url, offset, size, content)."""
    images: Stored
    """A tar of the images that the archive holds."""
    counts: dict[str, int]
    damage: list[str]

    @property
    def files(self) -> list[Stored]:
        return [self.found, self.images]


@dataclass(frozen=True)
class Scanner:
    storage: Storage
    settings: Crawl
    saved_images: Collection[str]
    blocklist: Blocklist
    hidden: Collection[str]
    """The saved images that it blocks."""

    def __call__(self, task: tuple[str, Sequence[File]]) -> tuple[str, Scan]:
        path, files = task
        stem = f"{path.removesuffix('.json')}-{unique_name()}"
        harvest, damage = Harvest(self.settings), []
        hidden = set(self.hidden)
        images: list[tuple[str, int, int, str]] = []
        with self.storage.writing(f"{stem}.tar") as draft:
            tar = TarWriter(draft.file)

            def keep(url: str, data: bytes | None) -> None:
                if data is None:
                    images.append((url, 0, 0, ""))
                elif self.blocklist.blocks_file(content := content_of(data)):
                    hidden.add(url)
                elif data and not self.blocklist.blocks_url(url):
                    images.append((url, tar.add(f"{len(images)}", data), len(data), content))

            for file in files:
                if is_page(file):
                    with open_bytes(file) as page:
                        read_saved_page(
                            harvest, page.read(LARGEST_PAGE), file.name, self.saved_images
                        )
                    continue
                with open_stream(file.url) as raw:
                    stream = _Watched(raw)
                    try:
                        read_archive(harvest, stream, keep)  # type: ignore[arg-type]
                    except (OSError, EOFError) as error:
                        damage.append(f"{file.name}: {error}")
                    if stream.error:
                        raise OSError(f"Cannot read {file.url}: {stream.error!r}")
            tar.close()
        links = [
            (url, text, page)
            for (url, text), page in harvest.pages.items()
            if source_of(url) not in hidden and not self.blocklist.blocks_url(url)
        ]
        found = self.storage.write(
            f"{stem}.links", json.dumps({"links": links, "images": images}).encode()
        )
        scan = Scan(found=found, images=draft.stored, counts=harvest.counts, damage=damage)
        return path, commit(self.storage, path, scan)


class _Watched:
    """Tells an outage, which must never be stored as a result, from a damaged file."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0
        self.error: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._stream.read(size)
            if size and not data and getattr(self._stream, "length", None):
                raise EOFError("the server sent less than it promised")
        except Exception as error:
            self.error = error
            return b""
        self._position += len(data)
        return data

    def tell(self) -> int:
        return self._position
