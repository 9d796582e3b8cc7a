"""The work of one task: fetch a shard's URLs, and write it with its statistics."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from http.client import responses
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


class _WorseThanBefore(Exception):
    pass


def download_shard(
    storage: Storage, options: DownloadOptions, shard: Shard, fetcher: "Fetcher"
) -> Fields:
    """Returns the shard's statistics. An outage never replaces a shard with a poorer one."""
    name, tally = options.shard_name(shard.number), _Tally()
    earlier = read_stats(storage, name)
    unchanged = earlier and earlier.get("fingerprint") == shard.fingerprint
    if options.output_format == "files" and not unchanged:
        earlier = None  # Its files are replaced one by one, so it cannot be kept.
        storage.remove(stats_path(name))

    def samples() -> Iterator[tuple[Fields, bytes | None]]:
        for fields, image, fault in _outcomes(options, shard, fetcher):
            tally.add(fields, fault)
            yield fields, image
        poorer = earlier and tally.statuses["success"] < earlier["successes"]
        if poorer and is_outage(tally.retryable, len(shard.rows)):
            raise _WorseThanBefore
        storage.remove(stats_path(name))

    try:
        write_shard(storage, name, options, shard.rows.schema, samples())
    except _WorseThanBefore:
        if earlier and unchanged:
            return earlier
        message = f"Shard {name} mostly failed, so the earlier one is kept. Try again later."
        raise Failure(message) from None
    origin = "" if options.incremental_mode == "extend" else digest(options.url_list)
    stats = tally.stats() | {"fingerprint": shard.fingerprint, "list": origin}
    storage.write(stats_path(name), json.dumps(stats, indent=4).encode())  # Last: it means "done".
    return stats


def _outcomes(
    options: DownloadOptions, shard: Shard, fetcher: "Fetcher"
) -> Iterator[tuple[Fields, bytes | None, Rejected | None]]:
    rows, pixels, limits = shard.rows.to_pylist(), options.pixels, options.limits
    for index, data in fetcher.fetch([row["url"] or "" for row in rows]):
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
                image, size, original = convert(data, pixels, boxes, options.skip_reencode)
                fields |= dict(zip(SIZES, (*size, *original), strict=True))
                if reason := limits.fault(*original):
                    raise Rejected(reason)
        except Rejected as fault:
            yield fields | {"error_message": _message(fault)}, None, fault
            continue
        if options.extract_exif:
            fields["exif"] = json.dumps(exif_without_location(data))
        if options.compute_hash:
            fields[options.compute_hash] = hashlib.new(options.compute_hash, data).hexdigest()
        yield fields | {"status": "success"}, image, None


class _Tally:
    def __init__(self) -> None:
        self.started, self.retryable = time.time(), 0
        self.statuses, self.messages, self.reasons = Counter[str](), Counter[str](), Counter[str]()

    def add(self, fields: Fields, fault: Rejected | None) -> None:
        self.statuses[fields["status"]] += 1
        self.messages[fields["error_message"] or "success"] += 1
        if fault:
            self.reasons[fault.reason] += 1
            self.retryable += fault.passing

    def stats(self) -> Fields:
        ended = time.time()
        return {
            "count": self.statuses.total(),
            "successes": self.statuses["success"],
            "failed_to_download": self.statuses["failed_to_download"],
            "failed_to_resize": self.statuses["failed_to_resize"],
            "duration": ended - self.started,
            "start_time": self.started,
            "end_time": ended,
            "status_dict": dict(self.messages.most_common()),
            "reasons": dict(self.reasons.most_common()),
            "retryable": self.retryable,
        }


def is_outage(retryable: int, count: int) -> bool:
    return retryable > count / 2


def _message(fault: Rejected) -> str:
    status = fault.reason.removeprefix("http_")
    if status.isdigit():
        return f"HTTP Error {status}: {responses.get(int(status), '')}"
    return MESSAGES.get(fault.reason) or ": ".join(filter(None, (fault.reason, fault.detail)))
