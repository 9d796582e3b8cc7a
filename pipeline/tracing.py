"""`lineage`: from a sample to all that was made of it, and from a result back to its sources."""

import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cluster.storage import Storage
from pipeline.catalog import Catalog, identity_of
from pipeline.finding import Finder, Found
from pipeline.history import latest_steps
from pipeline.loading import Overrides, load
from pipeline.manifests import is_manifest
from pipeline.registry import PREFIX, pin, versions_by_result
from pipeline.spec import Pipeline
from pipeline.upkeep.contents import Contents
from stages.errors import SettingsError
from stages.hashing import digest
from stages.model_source import MODEL_FILES
from stages.shards.blocklist import FORGOTTEN

USES = {"from": "trained on it", "validation": "validated on it", "train": "fine-tuned on it"}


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
    relations: dict[str, str] = {}
    holding: set[tuple[str, str]] = set()
    for path, row in sorted(
        (own for own in found if is_manifest(own.record)), key=lambda own: own.row.reason
    ):
        manifest = catalog.manifests[path]
        held = f"kept in {row.split}" if row.split else "kept"
        relations.setdefault(
            path,
            row.reason
            if row.reason == FORGOTTEN
            else f"rejected: {row.reason}"
            if row.reason
            else held,
        )
        versions = [*manifest.former, manifest.digests]
        if row.reason:
            versions = (
                versions[: int(row.detail) + 1] if row.reason == FORGOTTEN and row.detail else []
            )
        holding |= {(own[split], row.split) for own in versions for split in ("", row.split)}

    for path, manifest in catalog.manifests.items():  # Oldest first, so a model before its heirs.
        for link in catalog.links_of(path) if not manifest.output.subsets else ():
            if any(
                link.digest == digest and link.split in ("", split) for digest, split in holding
            ):
                usual = (
                    "scored on it" if link.setting == "from" and not manifest.is_a_model else None
                )
                relations.setdefault(path, usual or USES.get(link.setting, "read it"))
            elif (
                manifest.is_a_model
                and catalog.manifests[link.path].is_a_model
                and link.path in relations
            ):
                relations.setdefault(path, f"started from a model that {relations[link.path]}")
    asked = {(own.row.key, own.row.content) for own in named}
    samples = {
        (row.key, row.content): Sample(
            row.key, row.source, row.sha256, (row.key, row.content) not in asked
        )
        for _, row in found
    }
    return _described(
        pipeline,
        catalog,
        sorted(samples.values(), key=lambda s: (s.is_a_copy, s.source)),
        relations,
    )


def _results_named(pipeline: Pipeline, catalog: Catalog, subject: str) -> list[str]:
    if subject in pipeline.steps:
        step = latest_steps(pipeline).get(subject)
        if not (path := step and catalog.latest(step.identity)):
            raise SettingsError(f"{subject} has no result yet; run the pipeline first.")
        return [path]
    folder = pin(pipeline, subject) if subject.startswith(PREFIX) else os.path.abspath(subject)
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
            output=catalog.storage.url(
                posixpath.dirname(output.files[0].path if output.files else path)
            ),
            run_id=manifest.run_id,
            runs=_distinct([manifest.parent_run_id, *(run.run_id for run, _, _ in uses)]),
            versions=versions.get(path, []),
            sources=step.sources if step else [],
        )
        (
            traced.models
            if manifest.is_a_model
            else traced.datasets
            if output.tars or output.subsets
            else traced.scores
        ).append(result)
    return traced


def _distinct(ids: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, ids)))
