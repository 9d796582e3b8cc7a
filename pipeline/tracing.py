"""`lineage`: from a sample to all that was made of it, and from a result back to its sources."""

import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cluster.storage import Storage
from pipeline.catalog import Catalog, Link, identity_of
from pipeline.finding import Finder, Found
from pipeline.history import latest_steps
from pipeline.loading import Overrides, load
from pipeline.manifests import Manifest, is_manifest
from pipeline.registry import PREFIX, pin, versions_by_result
from pipeline.spec import Pipeline
from pipeline.upkeep.contents import Contents
from stages.errors import SettingsError
from stages.hashing import digest
from stages.model_source import MODEL_FILES
from stages.shards.blocklist import FORGOTTEN
from stages.shards.index import Row

LEARNT = "trained on it"


@dataclass(frozen=True)
class Sample:
    key: str
    source: str
    sha256: str
    is_a_copy: bool
    """It was not named, but has the same picture or is in the same document."""


@dataclass(frozen=True)
class Result:
    step: str
    stage: str
    relation: str
    is_latest: bool
    """Whether it is what one of the pipeline's steps last came to."""
    digest: str
    output: str
    run_id: str | None
    """The run that built it."""
    runs: list[str]
    """The parent runs that built or reused it."""
    versions: list[str]
    """As `models:/NAME/VERSION`."""
    sources: list[str]


@dataclass(frozen=True)
class Lineage:
    samples: list[Sample] = field(default_factory=list)
    datasets: list[Result] = field(default_factory=list)
    """With crawls."""
    models: list[Result] = field(default_factory=list)
    scores: list[Result] = field(default_factory=list)


def lineage(
    file: str | os.PathLike[str], subject: str, *, overrides: Overrides | None = None
) -> Lineage:
    """`subject` is a sample's URL, path, key or checksum. Or, to go the other way, it is a step,
    a run's id, `models:/NAME@ALIAS` or an exported model's folder."""
    pipeline = load(file, overrides)
    contents = Contents.of(pipeline.storage)
    catalog = contents.catalog
    if results := _results_named(pipeline, catalog, subject):
        earlier = catalog.with_ancestors(results)
        uses = {x.path: x for path in earlier[::-1] for x in catalog.links_of(path)}
        relations = {
            path: f"given as {x.setting}" + f", split {x.split}" * bool(x.split)
            for path, x in uses.items()
        }
        return _described(pipeline, catalog, [], relations | dict.fromkeys(results, "the subject"))
    finder = Finder(pipeline, contents)
    if not (named := finder.named_by(subject)):
        raise not_found(subject)
    return lineage_of(pipeline, catalog, named, finder.with_copies(named))


def not_found(subject: str) -> SettingsError:
    return SettingsError(
        f"Nothing in this root is called {subject}. Give a sample's URL, its file's path, or its "
        "`source` or `key` as the index has them."
    )


def lineage_of(
    pipeline: Pipeline, catalog: Catalog, named: Sequence[Found], found: Sequence[Found]
) -> Lineage:
    indexed = [own for own in found if is_manifest(own.record)]
    # Where a dataset has several of the rows, a kept one speaks for it.
    by_kept_last = sorted(indexed, key=lambda own: not own.row.reason)
    relations = {path: _fate_of(row) for path, row in by_kept_last}
    holding = {
        (digests[split], row.split)
        for path, row in indexed
        for digests in _versions_with(catalog.manifests[path], row)
        for split in ("", row.split)
    }
    for path, manifest in catalog.manifests.items():  # Oldest first, so a model before its heirs.
        if not manifest.output.subsets:
            uses = (
                _use(catalog, path, link, holding, relations) for link in catalog.links_of(path)
            )
            if use := max(uses, key=lambda use: (use.endswith(LEARNT), bool(use)), default=""):
                relations[path] = use

    asked = {(row.key, row.content) for _, row in named}
    rows = {(row.key, row.content): row for _, row in found}
    samples = [
        Sample(row.key, row.source, row.sha256, own not in asked) for own, row in rows.items()
    ]
    samples.sort(key=lambda sample: (sample.is_a_copy, sample.source))
    return _described(pipeline, catalog, samples, relations)


def _fate_of(row: Row) -> str:
    if row.reason:
        return FORGOTTEN if row.reason == FORGOTTEN else f"rejected: {row.reason}"
    return f"kept in {row.split}" if row.split else "kept"


def _versions_with(manifest: Manifest, row: Row) -> list[dict[str, str]]:
    """The digests that the dataset had while it kept the row."""
    versions = [*manifest.former, manifest.digests]
    if row.reason == FORGOTTEN and row.detail:
        return versions[: int(row.detail) + 1]
    return [] if row.reason else versions


def _use(
    catalog: Catalog,
    path: str,
    link: Link,
    holding: set[tuple[str, str]],
    relations: Mapping[str, str],
) -> str:
    """What a result did with the sample through one of its inputs, if anything."""
    manifest = catalog.manifests[path]
    if any(link.digest == digest and link.split in ("", split) for digest, split in holding):
        if manifest.learnt_from(link.setting):
            return LEARNT
        return "validated on it" if link.setting == "validation" else "scored on it"
    is_an_heir = manifest.is_a_model and catalog.manifests[link.path].is_a_model
    if is_an_heir and relations.get(link.path, "").endswith(LEARNT):
        return f"started from a model that {LEARNT}"
    return ""


def _results_named(pipeline: Pipeline, catalog: Catalog, subject: str) -> list[str]:
    if subject in pipeline.steps:
        step = latest_steps(pipeline).get(subject)
        if not (path := step and catalog.latest(step.identity)):
            raise SettingsError(f"{subject} has no result yet; run the pipeline first.")
        return [path]
    folder = (
        pin(pipeline, subject).folder if subject.startswith(PREFIX) else os.path.abspath(subject)
    )
    if os.path.isfile(f"{folder}/{MODEL_FILES[0]}"):
        if not (
            paths := catalog.with_digest(digest(list(map(Storage(folder).sha256, MODEL_FILES))))
        ):
            raise SettingsError(
                f"This root does not hold the model {subject}, or what it came from."
            )
        return paths
    return [p for p, own in catalog.manifests.items() if subject in (own.run_id, own.parent_run_id)]


def _described(
    pipeline: Pipeline, catalog: Catalog, samples: list[Sample], relations: Mapping[str, str]
) -> Lineage:
    traced = Lineage(samples)
    latest = {catalog.latest(step.identity) for step in latest_steps(pipeline).values()}
    has_models = any(catalog.manifests[path].is_a_model for path in relations)
    versions = versions_by_result(pipeline, catalog) if has_models else {}
    for path, manifest in catalog.manifests.items():
        if path not in relations:
            continue
        output, uses = manifest.output, catalog.uses_of(path)
        run, name, step = uses[-1] if uses else (None, identity_of(path)[:8], None)
        result = Result(
            step=name if not run or run.pipeline == pipeline.name else f"{run.pipeline}/{name}",
            stage=manifest.recipe.stage,
            relation=relations[path],
            is_latest=path in latest,
            digest=output.digest,
            output=catalog.storage.url(output.folder or posixpath.dirname(path)),
            run_id=manifest.run_id,
            runs=_distinct([manifest.parent_run_id, *(run.run_id for run, _, _ in uses)]),
            versions=versions.get(path, []),
            sources=step.sources if step else [],
        )
        others = traced.datasets if output.tars or output.subsets else traced.scores
        (traced.models if manifest.is_a_model else others).append(result)
    return traced


def _distinct(ids: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, ids)))
