"""A stage that makes up a large index over one stored image, with a fingerprint for each row."""

import hashlib
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from stages.copies.fingerprint import fingerprints
from stages.copies.near import fingerprint_memo, to_arrow
from stages.hashing import digest_of_text
from stages.output import Output
from stages.settings import Location
from stages.shards.index import Row
from stages.shards.writer import write_dataset
from stages.stage import Context, Stage

ROWS_PER_TAR, COPY_SHARE = 10_000, 0.05


class MadeUp(Stage):
    produces = "dataset"
    rows: int
    image: Location

    def run(self, context: Context) -> Output:
        image = Path(self.image).read_bytes()
        tars = [
            context.write(f"{context.attempt}-{n}.tar", image)
            for n in range(self.rows // ROWS_PER_TAR)
        ]
        rows = self._rows(context, image, [tar.path for tar in tars])
        return write_dataset(context, rows, {tar.path: tar for tar in tars}, [], 0)

    def _rows(self, context: Context, image: bytes, tars: list[str]) -> Iterator[Row]:
        chance, rng = random.Random(0), np.random.default_rng(0)
        words = [f"word{number}" for number in range(20_000)]
        prints = np.repeat(fingerprints([image]), self.rows)
        prints["coarse"] = rng.integers(1, 2**64, self.rows, np.uint64)
        copies = np.flatnonzero(rng.random(self.rows) < COPY_SHARE)
        prints["coarse"][copies] = (
            prints["coarse"][rng.integers(0, self.rows, len(copies))] ^ 0b10101
        )
        keys = sorted(digest_of_text(str(number)) for number in range(self.rows))
        for number, tar in enumerate(tars):
            own, rows = slice(number * ROWS_PER_TAR, (number + 1) * ROWS_PER_TAR), []
            for key in keys[own]:
                text = " ".join(chance.choices(words, k=chance.randint(1, 24)))
                sha256, original = (
                    hashlib.sha256(f"{key}{n}".encode()).hexdigest() for n in (0, 1)
                )
                sizes = {"original_width": chance.randint(100, 900), "original_height": 500}
                stored = {
                    "sha256": sha256,
                    "original_sha256": original,
                    "tar": tar,
                    "size": len(image),
                }
                rows.append(
                    Row(key, f"https://example.org/{key}.jpg", text, [text], **sizes, **stored)
                )
            known = pa.table({"tar": [tar] * len(rows), "sha256": [row.sha256 for row in rows]})
            fingerprint_memo(context.storage).add(known, to_arrow(prints[own]))
            yield from rows
