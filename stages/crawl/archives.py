"""WARC and WAT files, streamed."""

import html
from collections.abc import Callable
from typing import IO, Any

from fastwarc.warc import ArchiveIterator, WarcRecord, WarcRecordType
from pydantic_core import from_json

from stages.crawl.links import Harvest, resolve
from stages.crawl.pages import LARGEST_PAGE, read_page
from stages.fetch.opt_outs import ALWAYS_ADDRESSED, opt_out
from stages.ingest.captions import ENTITY

LARGEST_IMAGE = 50_000_000
CAPTURES = (WarcRecordType.response, WarcRecordType.resource)

Keep = Callable[[str, bytes | None], None]
"""Takes an image that the archive holds, by URL. None stands for one that has opted out."""


def read_archive(harvest: Harvest, stream: IO[bytes], keep: Keep) -> None:
    """Raises OSError or EOFError where the file is damaged, after reading all that comes before."""
    for record in ArchiveIterator(stream, parse_http=False):
        kind, declared = record.record_type, record.headers.get("Content-Type", "")
        target = (record.headers.get("WARC-Target-URI") or "").strip("<>")
        try:
            if kind in CAPTURES and (url := resolve(target, target)):
                _read_capture(harvest, record, url, keep)
            elif kind == WarcRecordType.metadata and declared == "application/json":
                _read_wat_record(harvest, _body(record, LARGEST_PAGE), target)
            else:
                _body(record, 0)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            harvest.counts["dropped/unreadable_record"] += 1


def _body(record: WarcRecord, limit: int) -> bytes:
    """The start of the content. The parser ends quietly where a file is cut off; this does not."""
    length, headers = record.content_length, record.http_headers
    data = record.reader.read(limit) if limit else b""
    coded = headers and ("Content-Encoding" in headers or "Transfer-Encoding" in headers)
    if not coded and len(data) + record.consume() < length:
        raise EOFError("the file is cut off")
    return data


def _read_capture(harvest: Harvest, record: WarcRecord, url: str, keep: Keep) -> None:
    kind, charset, directives = (record.headers.get("Content-Type") or "").lower(), None, []
    if record.is_http:
        record.parse_http(auto_decode="all", quirks_mode=True)
        headers = record.http_headers
        succeeded = headers and headers.status_code == 200
        kind, charset = (
            (record.http_content_type or "").lower() if succeeded else "",
            record.http_charset,
        )
        if headers and "X-Robots-Tag" in headers:
            directives = [
                value for name, value in headers.astuples() if name.lower() == "x-robots-tag"
            ]
    is_image = kind.startswith("image/") and "svg" not in kind
    if "html" in kind:
        read_page(harvest, _body(record, LARGEST_PAGE), url, charset, directives)
    elif is_image and opt_out(directives, harvest.settings.opt_outs):
        keep(url, None)
    elif (
        is_image
        and "WARC-Truncated" not in record.headers
        and record.content_length <= LARGEST_IMAGE
    ):
        keep(url, _body(record, LARGEST_IMAGE))
    else:
        _body(record, 0)


def _read_wat_record(harvest: Harvest, data: bytes, url: str) -> None:
    if b'"HTML-Metadata"' not in data:
        return
    response: dict[str, Any] = from_json(data)["Envelope"]["Payload-Metadata"][
        "HTTP-Response-Metadata"
    ]
    if response.get("Response-Message", {}).get("Status", "200") != "200":
        return
    page = response["HTML-Metadata"]
    head, directives = page.get("Head", {}), []
    for name, value in response.get("Headers", {}).items():
        if name.lower() == "x-robots-tag":
            directives += value if isinstance(value, list) else [value]
    for meta in head.get("Metas", ()):
        if meta.get("name", "").strip().lower() in ALWAYS_ADDRESSED:
            directives.append(meta.get("content", ""))
    if harvest.admits_page(directives):
        base = resolve(url, head.get("Base", "")) or url
        for link in page.get("Links", ()):
            if link.get("path") == "IMG@/src":
                text = link.get("alt", "")
                reference = ENTITY.sub(lambda entity: html.unescape(entity[0]), link.get("url", ""))
                harvest.add(resolve(base, reference) if text and reference else None, text, url)
