"""Scans the files that are new, then merges all scans into one table without repeats."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from pydantic_core import to_json

from cluster.errors import Failure
from cluster.listing import File
from cluster.storage import Span, Stored, read
from stages.batching import batched
from stages.crawl.inputs import is_page
from stages.crawl.links import SAVED, source_of
from stages.crawl.scan import Scan, Scanner
from stages.crawl.stage import Crawl
from stages.crawl.table import Link, links_to_parquet
from stages.events import Note, Progress
from stages.hashing import DIGEST_CHARACTERS, content_of, digest
from stages.output import Output, read_records
from stages.shards.blocklist import Blocklist
from stages.shards.spill import Spill
from stages.shards.tar import TarWriter
from stages.stage import Context

PAGES_PER_TASK = 200
LINKS_PER_PART = 100_000
SHOWN, HELD = range(2)  # What is known of a URL: that a page shows it, or its bytes.


def build_links(context: Context, settings: Crawl) -> Output:
    scans = _scan_all(context, settings)
    counts: Counter[str] = Counter({"pages": 0, "links": 0, "archived": 0})
    hasher, parts = hashlib.sha256(), list[Stored]()
    with Spill() as found, context.storage.writing(context.path("saved.tar")) as saved:
        for scan in scans:
            counts.update(scan.counts)
            for fault in scan.damage:
                counts["damaged_files"] += 1
                context.log(Note(f"read up to the damage in {fault}"))
            contents = json.loads(context.storage.read(scan.found.path))
            found.extend((url, (SHOWN, text, page)) for url, text, page in contents["links"])
            held = contents["images"]
            found.extend(
                (url, (HELD, content, scan.images.path, *span)) for url, *span, content in held
            )
        tar = TarWriter(saved.file)
        for links in batched(_merge(context, found, tar, counts), LINKS_PER_PART):
            parts.append(context.write(f"links-{len(parts):05}.parquet", links_to_parquet(links)))
            hasher.update(to_json([link[:4] for link in links]))
        tar.close()
    if not parts:
        dropped = ", ".join(
            f"{n:,} {name.rpartition('/')[2]}" for name, n in counts.most_common() if n
        )
        raise Failure(f"No image with alt-text was found. Counted: {dropped or 'nothing'}.")
    tars = [saved.stored, *(scan.images for scan in scans)]
    return Output(
        digest=hasher.hexdigest()[:DIGEST_CHARACTERS], metrics=dict(counts), files=parts, tars=tars
    )


def _scan_all(context: Context, settings: Crawl) -> list[Scan]:
    storage, files = context.storage, context.files["source"]
    saved_images = frozenset(file.name for file in context.files["images"])
    batches = [[file] for file in files if not is_page(file)]
    batches += batched(filter(is_page, files), PAGES_PER_TASK)
    rules = [settings.revision, settings.model_dump(exclude={"source", "paths_base"})]
    beside = digest(sorted(saved_images))

    def path_of(batch: Sequence[File]) -> str:
        contents = [[f.name, beside, f.content] if is_page(f) else f.content for f in batch]
        return f"crawls/{digest([rules, contents])}.json"

    tasks = {path_of(batch): batch for batch in batches}
    scans = read_records(storage, Scan, [p for p in storage.records("crawls") if p in tasks])
    damaged = set(storage.damaged([file for scan in scans.values() for file in scan.files]))
    for path in [path for path, scan in scans.items() if damaged.intersection(scan.files)]:
        storage.remove(path)
        del scans[path]
    if new := [(path, batch) for path, batch in tasks.items() if path not in scans]:
        done, total = 0, sum(len(batch) for _, batch in new)
        blocklist = Blocklist.read(storage)
        hidden = {f.name for f in context.files["images"] if blocklist.blocks_file(f.content)}
        scanner = Scanner(storage, settings, saved_images, blocklist, hidden)
        for path, scan in context.cluster.map(scanner, new):
            scans[path], done = scan, done + len(tasks[path])
            context.log(Progress(done, total, f"{done:,} of {total:,} new files"))
    return [scans[path] for path in tasks]


def _merge(context: Context, found: Spill, tar: TarWriter, counts: Counter[str]) -> Iterator[Link]:
    """In URL order, which brings a link together with its image from any file of the crawl."""
    saved_images = {file.name: file for file in context.files["images"]}
    for url, values in found.groups():
        shown = [value[1:] for value in values if value[0] == SHOWN]
        held = [value[1:] for value in values if value[0] == HELD]
        if any(not content for content, *_ in held):
            counts["dropped/image_opted_out"] += len(shown)
            continue
        if url.startswith(SAVED) and (file := saved_images.get(source_of(url))):
            url, data = file.name, read(Span(file.url))
            held = [
                (content_of(data), context.path("saved.tar"), tar.add("image", data), len(data))
            ]
        pages: dict[str, str] = {}
        for text, page in shown:
            pages.setdefault(text, page)
        counts["links"] += len(pages)
        counts["archived"] += len(pages) if held else 0
        counts["dropped/repeat"] += len(shown) - len(pages)
        yield from (
            Link(url, text, page, *(held[-1] if held else ())) for text, page in pages.items()
        )
