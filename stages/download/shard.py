"""The work of one task: fetch a shard's URLs, and write it with its statistics."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from http.client import responses
from itertools import starmap
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from cluster.errors import Failure
from cluster.storage import Storage
from stages.download.layout import SIZES, Fields, read_stats, stats_path, write_shard
from stages.download.options import DownloadOptions
from stages.errors import Rejected
from stages.hashing import digest
from stages.images.convert import convert
from stages.images.exif import exif_without_location
from stages.images.verify import verify_hash

if TYPE_CHECKING:
    from stages.fetch.fetcher import Fetcher

# Scripts look for img2dataset's own words.
MESSAGES = {
    "opted_out": "Use of image disallowed by X-Robots-Tag directive",
    "hash_mismatch": "hash mismatch",
    "too_small": "image too small",
    "too_large": "image area too large",
    "too_many_pixels": "image area too large",
    "too_narrow": "aspect ratio too large",
} | dict.fromkeys(("not_an_image", "truncated", "undecodable"), "Image decoding error")


class Shard(NamedTuple):
    number: int
    rows: pa.Table
    faults: dict[int, str]
    """Why the list's row at a place could not be read."""
    fingerprint: str


def download_shard(
    storage: Storage, options: DownloadOptions, shard: Shard, fetcher: "Fetcher"
) -> Fields:
    started, name = time.time(), options.shard_name(shard.number)
    rows, pixels, limits = shard.rows.to_pylist(), options.pixels, options.limits
    earlier = read_stats(storage, name)
    statuses, messages, reasons = Counter[str](), Counter[str](), Counter[str]()

    def process(index: int, data: bytes | Rejected) -> tuple[Fields, bytes | None, Rejected | None]:
        given = rows[index]
        fields = given | {"key": options.key(shard.number, index), "status": "failed_to_download"}
        fields |= {"error_message": None, **dict.fromkeys(SIZES)}
        try:
            if index in shard.faults:
                raise Rejected("unreadable_row", shard.faults[index])
            if isinstance(data, Rejected):
                raise data
            if options.verify_hash:
                verify_hash(data, given[options.verify_hash[1]])
            fields["status"], image = "failed_to_resize", data
            if not options.disable_all_reencoding:
                boxes = given[options.bbox_col] if options.bbox_col else None
                image, size, original = convert(
                    data, pixels, boxes, keep_tags=options.skip_reencode
                )
                fields |= dict(zip(SIZES, (*size, *original), strict=True))
                if reason := limits.fault(*original):
                    raise Rejected(reason)
        except Rejected as fault:
            return fields | {"error_message": _message(fault)}, None, fault.with_traceback(None)
        if options.extract_exif:
            fields["exif"] = json.dumps(exif_without_location(data))
        if options.compute_hash:
            fields[options.compute_hash] = hashlib.new(options.compute_hash, data).hexdigest()
        return fields | {"status": "success"}, image, None

    def counted() -> Iterator[tuple[Fields, bytes | None]]:
        for fields, image, fault in starmap(
            process, fetcher.fetch([row["url"] or "" for row in rows])
        ):
            statuses.update([fields["status"], *["retryable"] * bool(fault and fault.passing)])
            messages[fields["error_message"] or "success"] += 1
            reasons.update([fault.reason] if fault else [])
            yield fields, image
        if (
            earlier
            and is_outage(statuses["retryable"], len(rows))
            and statuses["success"] < earlier["successes"]
        ):
            raise Failure(
                f"Shard {name} mostly failed, so the earlier one is kept. Try again later."
            )
        storage.remove(stats_path(name))

    if (
        options.output_format == "files"
        and earlier
        and earlier.get("fingerprint") != shard.fingerprint
    ):
        earlier = None  # Its files are replaced one by one, so it cannot be kept.
        storage.remove(stats_path(name))
    write_shard(storage, name, options, shard.rows.schema, counted())
    stats = {
        "count": len(rows),
        "successes": statuses["success"],
        "failed_to_download": statuses["failed_to_download"],
        "failed_to_resize": statuses["failed_to_resize"],
        "duration": time.time() - started,
        "start_time": started,
        "end_time": time.time(),
        "status_dict": dict(messages.most_common()),
        "reasons": dict(reasons.most_common()),
        "retryable": statuses["retryable"],
        "fingerprint": shard.fingerprint,
        "list": "" if options.incremental_mode == "extend" else digest(options.url_list),
    }
    storage.write(stats_path(name), json.dumps(stats, indent=4).encode())  # Last: it means "done".
    return stats


def is_outage(retryable: int, count: int) -> bool:
    return retryable > count / 2


def _message(fault: Rejected) -> str:
    status = fault.reason.removeprefix("http_")
    if status.isdigit():
        return f"HTTP Error {status}: {responses.get(int(status), '')}"
    return MESSAGES.get(fault.reason) or ": ".join(filter(None, (fault.reason, fault.detail)))
