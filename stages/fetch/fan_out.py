"""Spreads shards of URLs over the cluster, with one fetcher a core and one ledger for all."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from cluster.session import Cluster
from stages.fetch.ledger import Ledger, Report
from stages.fetch.settings import FetchSettings

if TYPE_CHECKING:
    from stages.fetch.fetcher import Fetcher

Shard = TypeVar("Shard")
Result = TypeVar("Result")

# A worker holds several shards, so that it stays busy while one waits for its last slow URLs.
URLS_IN_HAND = 20_000
FEWEST_SHARDS_IN_HAND, MOST_SHARDS_IN_HAND = 2, 32


def map_fetching(
    cluster: Cluster,
    settings: FetchSettings,
    work: "Callable[[Shard, Fetcher], Result]",
    shards: Iterable[Shard],
    shard_size: int,
    most_workers: int | None = None,
) -> Iterator[Result]:
    overlap = min(
        MOST_SHARDS_IN_HAND, max(FEWEST_SHARDS_IN_HAND, math.ceil(URLS_IN_HAND / shard_size))
    )
    with cluster.service(partial(Ledger, settings.per_host)) as ledger:
        set_up = partial(_with_fetcher, work, settings, ledger)
        yield from cluster.map_with(set_up, shards, overlap, most_workers)


def _with_fetcher(
    work: "Callable[[Shard, Fetcher], Result]",
    settings: FetchSettings,
    ledger: Callable[[Report], dict[str, int]],
) -> Callable[[Shard], Result]:
    from stages.fetch.fetcher import Fetcher

    fetcher = Fetcher(settings, ledger)
    return lambda shard: work(shard, fetcher)
