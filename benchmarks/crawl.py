"""`crawl` beside bare WARC iteration and HTML parsing, on archives of the same real pages."""

import argparse
import gzip
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

from fastwarc.warc import ArchiveIterator, WarcRecordType
from selectolax.lexbor import LexborHTMLParser

from benchmarks.common import SHARDMILL, data_folder, timed
from stages.crawl.pages import AS_WRITTEN


def write_archive(path: Path, pages: list[bytes], records: int) -> None:
    """Every page gets a host of its own, so that its relative links are new."""
    with path.open("wb") as file:
        for number in range(records):
            reply = (
                b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n"
                + pages[number % len(pages)]
            )
            header = (
                f"WARC/1.0\r\nWARC-Type: response\r\n"
                f"WARC-Target-URI: http://{path.name[0]}-{number}.test/\r\n"
                f"Content-Type: application/http; msgtype=response\r\n"
                f"Content-Length: {len(reply)}\r\n\r\n"
            )
            file.write(gzip.compress(header.encode() + reply + b"\r\n\r\n", compresslevel=1))


def parse_only(path: Path) -> None:
    with path.open("rb") as file:
        for record in ArchiveIterator(file, WarcRecordType.response):
            LexborHTMLParser(record.reader.read(), options=AS_WRITTEN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=30_000, help="in each archive")
    parser.add_argument("--archives", type=int, default=4)
    options, cores = parser.parse_args(), os.cpu_count()
    count = options.pages
    pages = [path.read_bytes() for path in sorted(data_folder().glob("web/html/*.html"))]
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.Pool(cores) as pool:
        archives = [Path(scratch, f"{number}.warc.gz") for number in range(options.archives)]
        pool.starmap(write_archive, [(path, pages, count) for path in archives])
        started = time.monotonic()
        pool.map(parse_only, archives)
        floor = time.monotonic() - started
        Path(scratch, "p.yaml").write_text("steps: {links: {stage: crawl, source: '*.warc.gz'}}")
        ours = timed([SHARDMILL, "run", Path(scratch, "p.yaml"), "--json"])
    metrics = json.loads(ours.output)["steps"]["links"]["metrics"]
    print(
        f"{options.archives * count:,} pages: bare {floor:.1f} s, "
        f"crawl {ours.seconds:.1f} s ({ours.seconds / floor:.2f}x)"
    )
    print(metrics)


if __name__ == "__main__":
    main()
