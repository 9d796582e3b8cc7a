"""`forget`: blocks a sample, and then erases it."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cluster.storage import is_web_address
from pipeline.catalog import Catalog
from pipeline.finding import Finder, Found
from pipeline.leases import close_abandoned_runs
from pipeline.loading import Overrides, load
from pipeline.manifests import is_manifest
from pipeline.tracing import LEARNT, Lineage, Result, lineage_of, not_found
from pipeline.upkeep.contents import Contents
from pipeline.upkeep.pending import FOLDER, done_path, finish_takedowns
from stages.errors import SettingsError
from stages.hashing import digest, digest_of_text
from stages.output import commit
from stages.shards.blocklist import FORGOTTEN, Takedown, marks_of


@dataclass(frozen=True)
class Forgetting:
    held_by: Lineage
    retrain: list[Result]
    """The models that learnt from it."""
    erased: bool = False
    unreached: list[str] = field(default_factory=list)
    """Artifacts that show it, in tracking stores other than this pipeline's."""


def forget(
    file: str | os.PathLike[str],
    subject: str,
    *,
    yes: bool | Callable[[Forgetting], bool] = False,
    overrides: Overrides | None = None,
) -> Forgetting:
    """Finds a sample as `lineage` does, with its copies. Takes them down for good if `yes` is true
    or is a function that approves the list. A URL or file that the root lacks is only blocked."""
    pipeline = load(file, overrides)
    close_abandoned_runs(pipeline)
    contents = Contents.of(pipeline.storage)
    finder = Finder(pipeline, contents)
    named = finder.named_by(subject)
    own_mark = digest_of_text(subject) if is_web_address(subject) else finder.content_of(subject)
    if not named and not own_mark:
        raise not_found(subject)
    _check_one_meaning(contents.catalog, subject, named)
    found = finder.with_copies(named)
    held_by = lineage_of(pipeline, contents.catalog, named, found)
    learnt = [model for model in held_by.models if model.relation.endswith(LEARNT)]
    shown = Forgetting(held_by, learnt)
    if not (yes(shown) if callable(yes) else yes):
        return shown

    rows = [row for _, row in found]
    marks = {mark for row in rows if row.reason != FORGOTTEN for mark in marks_of(row)}
    marks |= {own_mark} if own_mark else set()
    takedown = Takedown(marks=sorted(marks), keys=sorted({row.key for row in rows}))
    path = f"{FOLDER}/{digest(takedown.marks)}.json"
    commit(pipeline.storage, path, takedown)
    pipeline.storage.remove(done_path(path))  # Asked twice, it looks everywhere again.
    return replace(shown, erased=True, unreached=finish_takedowns(pipeline))


def _check_one_meaning(catalog: Catalog, subject: str, named: Sequence[Found]) -> None:
    """Two sources may each have a `cat/1.jpg`. One source may have had several versions of it."""
    sources = defaultdict[str, set[str]](set)
    for record, row in () if is_web_address(subject) else named:
        if is_manifest(record) and subject in (row.source, row.key) and row.source:
            for _, _, step in catalog.uses_of(record):
                sources[row.content.partition("+")[0]].update(step.sources[:1])
    places = sorted(set().union(*sources.values()))
    if len(sources) > 1 and len(places) > 1:
        raise SettingsError(
            f"{subject} names different files in {' and '.join(places)}. "
            "Give the file's whole path, or the checksum that `lineage` shows."
        )
