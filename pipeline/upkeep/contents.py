"""A root's files, sorted by the records that name them."""

import posixpath
import re
from dataclasses import dataclass
from typing import Self

from cluster.storage import Storage, Stored
from pipeline.catalog import Catalog
from stages.crawl.scan import Scan
from stages.curate import frozen
from stages.curate.frozen import Frozen
from stages.output import Output, read_records
from stages.shards import memo
from stages.shards.pool import Receipt

POOLS = ("images", "pages", "shards")
CACHES = ("scans", "features", "sentences")
RECEIPT = re.compile(r"(images/\w+|pages/\w+|shards|frozen/[^/]+/shards)/\w+\.json")
ATTEMPT = re.compile(r"steps/\w+/[\da-f]{16}/.+")


@dataclass(frozen=True)
class Contents:
    storage: Storage
    catalog: Catalog
    sizes: dict[str, int]
    receipts: dict[str, Receipt]
    scans: dict[str, Scan]
    frozen: dict[str, Frozen]

    @classmethod
    def of(cls, storage: Storage) -> Self:
        catalog = Catalog(storage)
        sizes = dict(catalog.files)
        for folder in (*POOLS, *CACHES, "crawls", frozen.FOLDER, memo.FOLDER, "tmp"):
            sizes |= storage.walk(folder)

        def matching(pattern: str | re.Pattern[str]) -> list[str]:
            return [path for path in sizes if re.fullmatch(pattern, path)]

        return cls(
            storage,
            catalog,
            sizes,
            read_records(storage, Receipt, matching(RECEIPT)),
            read_records(storage, Scan, matching(r"crawls/\w+\.json")),
            read_records(storage, Frozen, matching(r"frozen/[^/]+/manifest\.json")),
        )

    @property
    def shard_files(self) -> list[Stored]:
        files = [file for receipt in self.receipts.values() for file in receipt.files]
        return files + [file for scan in self.scans.values() for file in scan.files]

    @property
    def outputs(self) -> dict[str, Output]:
        """Of steps and of frozen test sets, by their record's path."""
        outputs = {path: manifest.output for path, manifest in self.catalog.manifests.items()}
        return outputs | {path: frozen.output for path, frozen in self.frozen.items()}

    def below(self, *folders: str) -> list[str]:
        prefixes = tuple(f"{folder}/" for folder in folders)
        return [path for path in self.sizes if path.startswith(prefixes)]

    def leftovers(self) -> list[str]:
        """What no record names: the files of attempts that failed, were killed or lost a race."""
        named = {file.path for file in self.shard_files}
        for output in self.outputs.values():
            named |= {file.path for file in (*output.files, *output.tables)}
            named |= {tar.path for tar in output.tars if ATTEMPT.match(tar.path)}
        remembered = {memo.folder_of(receipt.tar.path) for receipt in self.receipts.values()}
        loose = [p for p in self.below(*POOLS, "crawls", frozen.FOLDER) if not p.endswith(".json")]
        loose += [*filter(ATTEMPT.fullmatch, self.sizes), *self.below("tmp")]
        stale = (p for p in self.below(memo.FOLDER) if _two_levels(p) not in remembered)
        partial = (path for path in self.sizes if path.endswith(".partial"))
        return sorted({*(path for path in loose if path not in named), *stale, *partial})


def _two_levels(path: str) -> str:
    return posixpath.join(*path.split("/")[:2])
