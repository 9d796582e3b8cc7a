"""Copies a step's result out of the root, in a form that other tools read."""

import json
import os
import re
from collections.abc import Iterable, Sequence

from cluster.storage import Storage, Stored
from pipeline.leases import close_abandoned_runs
from pipeline.loading import Overrides, load
from pipeline.planner import finished_output
from stages.errors import SettingsError
from stages.settings import Location, Reference
from stages.shards.dataset import Dataset
from stages.shards.export import export_dataset

MARKER = ".shardmill-export"
EXPORTED = re.compile(
    r"(links-|predictions-)?\d{5,}\.(tar|parquet)|(sizes|config|tokenizer|scores)\.json|model\.safetensors"
    r"|(pages|regions|words|predictions)\.csv"
)
PAGE_FOLDERS = ("text", "crops")


def export(
    file: str | os.PathLike[str],
    step: str,
    folder: str | os.PathLike[str],
    *,
    overrides: Overrides | None = None,
    shard_size: int | None = None,
    crops: bool = False,
) -> list[str]:
    """Writes a finished step, or `STEP.SPLIT`, to a folder or URL. Returns the files' names.

    Pages also come as text and tables, and with `crops`, as a picture of each region.
    It replaces an earlier export there, and refuses to overwrite anything else.
    """
    pipeline, reference = load(file, overrides), Reference(step)
    close_abandoned_runs(pipeline)
    if shard_size is not None and shard_size < 1:
        raise SettingsError("The shard size must be at least 1.")
    output, stage = finished_output(pipeline, reference), pipeline.step(reference.step).stage

    dataset = Dataset(pipeline.storage, output, reference.part) if output.subsets else None
    has_pages = dataset is not None and dataset.has_pages
    if crops and not has_pages:
        raise SettingsError(f"{reference.step} has no regions to crop; name an ocr step.")
    target = Storage(Location.parse(os.fspath(folder), os.getcwd()))
    present = target.sizes("")
    earlier = set(filter(EXPORTED.fullmatch, present))
    if MARKER in present:
        earlier.update(target.read(MARKER).decode().split("\0")[1:])
    elif taken := [*earlier, *filter(target.exists, PAGE_FOLDERS if has_pages else ())]:
        raise SettingsError(f"{folder} already holds {min(taken)}; export to an empty folder.")
    target.write(MARKER, _listing(earlier))

    if output.tables and not (reference.part or shard_size):
        names = _export_tables(pipeline.storage, output.tables, target)
    elif dataset is not None:
        size = shard_size or getattr(stage, "shard_size", None) or 10_000
        names = export_dataset(dataset, target, size)
        if has_pages:
            from stages.ocr.export import export_pages

            names += export_pages(dataset, target, crops)
    else:
        names = [target.write(f.name, pipeline.storage.read(f.path)).path for f in output.files]
    if stage.produces == "scores":
        names.append(
            target.write("scores.json", json.dumps(output.metrics, indent=1).encode()).path
        )
    for name in earlier.difference(names):
        target.remove(name)
    target.write(MARKER, _listing(names))
    return names


def _export_tables(storage: Storage, tables: Sequence[Stored], target: Storage) -> list[str]:
    """Parquet stays in parts, and CSV becomes one file."""
    if not tables[0].name.endswith(".csv"):
        return [target.write(table.name, storage.read(table.path)).path for table in tables]
    with target.writing("predictions.csv") as draft:
        for number, table in enumerate(tables):
            data = storage.read(table.path)
            draft.file.write(data.partition(b"\r\n")[2] if number else data)
    return [draft.stored.path]


def _listing(names: Iterable[str]) -> bytes:
    return "\0".join(["A later export may replace these files:\n", *names]).encode()
