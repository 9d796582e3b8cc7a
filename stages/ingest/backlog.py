"""The inputs whose images no earlier run has processed."""

import math
from collections.abc import Sequence

from cluster.storage import is_web_address
from stages.batching import batched
from stages.events import Progress
from stages.fetch.fan_out import map_fetching
from stages.fetch.settings import FetchSettings
from stages.ingest.shard import Input, ShardWriter
from stages.shards.index import Row
from stages.shards.pool import Known
from stages.shards.spill import Spill
from stages.stage import Context

SHARDS_PER_CORE = 4
SMALLEST_SHARD = 100


class Backlog:
    def __init__(self, spill: Spill) -> None:
        self._spill = spill
        self.count = 0
        self._has_urls = False

    def extend(self, inputs: Sequence[Input]) -> None:
        self._spill.extend((item.row.key, (*item[1:], *item.row)) for item in inputs)
        self.count += len(inputs)
        self._has_urls = self._has_urls or any(is_web_address(item.url) for item in inputs)

    def process(
        self,
        context: Context,
        writer: ShardWriter,
        fetching: FetchSettings,
        known: Known,
        largest: int,
    ) -> int:
        """Writes them as shards, in key order, and adds those to `known`. Returns how many."""
        if not self.count:
            return 0
        even = math.ceil(self.count / (SHARDS_PER_CORE * context.cluster.resources().cpus))
        size = min(largest, max(even, SMALLEST_SHARD))
        inputs = (Input(Row._make(value[3:]), *value[:3]) for _, (value,) in self._spill.groups())
        shards = (
            (known.name_for([item.row for item in batch]), batch) for batch in batched(inputs, size)
        )
        if self._has_urls:
            receipts = map_fetching(context.cluster, fetching, writer, shards, size)
        else:
            receipts = context.cluster.map(writer, shards)
        done = built = 0
        context.log(Progress(0, self.count, f"0 of {self.count:,} new images"))
        for receipt in receipts:
            known.add(receipt)
            done, built = done + receipt.inputs, built + 1
            context.log(Progress(done, self.count, f"{done:,} of {self.count:,} new images"))
        return built
