"""Downloads the shards that an output folder lacks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from cluster.errors import Failure
from cluster.session import Cluster
from cluster.storage import Storage
from stages.download.layout import OUTPUT_NAME, Fields, read_stats, stats_path
from stages.download.lists import open_lists, shards_of
from stages.download.options import DownloadOptions
from stages.download.shard import Shard, download_shard, is_outage
from stages.errors import SettingsError
from stages.events import Log, Note, Progress
from stages.fetch.fan_out import map_fetching
from stages.hashing import digest


@dataclass
class DownloadResult:
    output: str
    urls: int = 0
    successes: int = 0
    shards_built: int = 0
    shards_reused: int = 0
    reasons: Counter[str] = field(default_factory=Counter)

    def add(self, stats: Fields) -> None:
        self.urls += stats["count"]
        self.successes += stats["successes"]
        self.reasons.update(stats.get("reasons", {}))

    def __str__(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.most_common(5))
        return f"{self.successes:,} images from {self.urls:,} URLs" + (reasons and f"; {reasons}")


def download_all(options: DownloadOptions, cluster: Cluster, log: Log) -> DownloadResult:
    lists, storage = open_lists(options), Storage(options.output_folder)
    if options.enable_wandb:
        log(Note("Nothing is sent to W&B. For tracked runs, use `ingest` in a pipeline file."))
    present = [match for match in map(OUTPUT_NAME.fullmatch, storage.sizes("")) if match]
    for table in lists:
        if table.table.file.url in [storage.url(match[0]) for match in present]:
            raise SettingsError(
                f"The output would overwrite {table.table.file.url}; choose another folder."
            )
    if options.incremental_mode == "overwrite":
        for name in {match[1] for match in present}:
            _remove_shard(storage, name)
    finished = [int(match[1]) for match in present if match[2] == "_stats.json"]
    first = max(finished, default=-1) + 1 if options.incremental_mode == "extend" else 0
    result = DownloadResult(storage.root)

    def missing() -> Iterator[Shard]:
        for shard in shards_of(lists, options, first):
            stats = read_stats(storage, options.shard_name(shard.number))
            if stats and _still_holds(stats, shard):
                result.add(stats)
                result.shards_reused += 1
            else:
                yield shard

    shards = missing()
    if start := next(shards, None):
        work = partial(download_shard, storage, options)
        size, workers = options.number_sample_per_shard, options.processes_count
        for stats in map_fetching(
            cluster, options.fetching, work, chain([start], shards), size, workers
        ):
            result.add(stats)
            result.shards_built += 1
            log(Progress(result.urls, None, str(result)))
    if not result.successes:
        raise Failure(f"Nothing was downloaded: {result}." + _advice(result))
    end = first + result.shards_built + result.shards_reused
    for name in (options.shard_name(number) for number in finished if number >= end):
        if (read_stats(storage, name) or {}).get("list") == digest(options.url_list):
            _remove_shard(storage, name)  # The list has become shorter.
    if options.output_format == "webdataset":
        _write_length(storage)
    return result


def _still_holds(stats: Fields, shard: Shard) -> bool:
    """img2dataset's own shards have no fingerprint, and are trusted as it trusts them."""
    failed = not stats["successes"] or is_outage(stats.get("retryable", 0), stats["count"])
    return not failed and stats.get("fingerprint", shard.fingerprint) == shard.fingerprint


def _remove_shard(storage: Storage, name: str) -> None:
    """Its statistics go first, so that a kill leaves no false "done"."""
    for path in (stats_path(name), f"{name}.tar", f"{name}.parquet", name):
        storage.remove(path)


def _advice(result: DownloadResult) -> str:
    refused = "address_refused" in result.reasons
    return " If the hosts are yours, list them with --allow_hosts." if refused else ""


def _write_length(storage: Storage) -> None:
    """For open_clip. Its other choice, sizes.json, would break img2dataset in this folder."""
    names = [match[1] for match in map(OUTPUT_NAME.fullmatch, storage.records("")) if match]
    total = sum((read_stats(storage, name) or {}).get("successes", 0) for name in names)
    storage.write("__len__", b"%d\n" % total)
