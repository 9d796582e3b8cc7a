"""Removes what the blocklist names from a root that nothing else is using. It can be repeated."""

import json
import shutil
from collections.abc import Mapping, Sequence, Set

from cluster.storage import Stored
from pipeline.previews import REPORTS, remove_previews
from pipeline.spec import Pipeline
from pipeline.upkeep.contents import Contents
from stages.crawl.links import source_of
from stages.hashing import digest_of_text
from stages.output import overwrite, read_records
from stages.shards.blocklist import Blocklist, Takedown
from stages.shards.erasing import erase_from_dataset, erase_from_shard
from stages.shards.index import from_parquet


def erase(pipeline: Pipeline, takedowns: Sequence[str]) -> list[str]:
    """Returns the previews that it cannot reach."""
    storage, contents = pipeline.storage, Contents.of(pipeline.storage)
    blocklist = Blocklist.read(storage)
    keys = {key for own in read_records(storage, Takedown, takedowns).values() for key in own.keys}
    damaged = set(storage.damaged(contents.shard_files))
    tars = {
        receipt.tar.path: erase_from_shard(storage, path, receipt, blocklist, damaged)
        for path, receipt in contents.receipts.items()
    }
    _amend_datasets(contents, blocklist, tars)
    _drop_crawls(contents, blocklist, keys)
    for path in filter(lambda path: path.endswith(".json"), contents.below("scans")):
        members = json.loads(storage.read(path))["members"]
        if any(m.get("size") and blocklist.blocks_file(m["content"]) for m in members):
            storage.remove_all([path, path.removesuffix("json") + "tar"])
    # Their files are named by whole batches of samples, and do not say which.
    storage.remove_all(["features", "sentences"])
    storage.remove_all(Contents.of(storage).leftovers())
    shutil.rmtree(pipeline.local_state / REPORTS, ignore_errors=True)
    return remove_previews(pipeline, keys | blocklist.marks)


def _amend_datasets(contents: Contents, blocklist: Blocklist, tars: Mapping[str, Stored]) -> None:
    storage = contents.storage
    for path, manifest in contents.catalog.manifests.items():
        if manifest.output.subsets:
            output = erase_from_dataset(
                storage, manifest.output, blocklist, tars, len(manifest.former)
            )
            changes: dict[str, object] = {"output": output}
            if output.files != manifest.output.files:
                changes["former"] = (*manifest.former, manifest.digests)
            if output != manifest.output:
                overwrite(storage, path, manifest.model_copy(update=changes))
    for path, frozen in contents.frozen.items():
        output = erase_from_dataset(storage, frozen.output, blocklist, tars, 0)
        overwrite(storage, path, frozen.model_copy(update={"output": output}))


def _drop_crawls(contents: Contents, blocklist: Blocklist, keys: Set[str]) -> None:
    """The next run scans those archives again, leaving out what is blocked."""
    storage = contents.storage

    def mentions(urls: Sequence[str], files: Sequence[str]) -> bool:
        named = (
            digest_of_text(source_of(url)) in keys or blocklist.blocks_url(url) for url in urls
        )
        return any(named) or any(map(blocklist.blocks_file, files))

    for manifest in contents.catalog.manifests.values():
        if manifest.recipe.stage == "crawl":
            output = manifest.output
            present = [file for file in output.files if file.path in contents.sizes]
            tables = (from_parquet(storage.read(f.path), ["url", "content"]) for f in present)
            if any(mentions(own["url"].to_pylist(), own["content"].to_pylist()) for own in tables):
                # The first of its tars is its own, with the images that were saved beside pages.
                storage.remove_all(file.path for file in [output.tars[0], *output.files])
    for path, scan in contents.scans.items():
        found = (
            json.loads(storage.read(scan.found.path)) if scan.found.path in contents.sizes else {}
        )
        images = found.get("images", [])
        urls = [url for url, *_ in found.get("links", []) + images]
        if not found or mentions(urls, [content for *_, content in images]):
            storage.remove(path)
