"""Every result in a root, and what each was made from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from cluster.storage import Storage
from pipeline.history import RunRecord, StepRecord, all_runs
from pipeline.manifests import Manifest, digest_of_files, is_manifest
from stages.hashing import DIGEST_CHARACTERS
from stages.output import read_records
from stages.settings import leaves
from stages.shards.dataset import Dataset


class Link(NamedTuple):
    """One result that another was made from."""

    setting: str
    digest: str
    """Of what was read: a model, a dataset or one split, as it was at the time."""
    path: str
    split: str


def identity_of(path: str) -> str:
    return path.split("/")[1]


class Catalog:
    """Results are named by their manifest's path, and linked by the digests in their recipes."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.files = storage.walk("steps")
        manifests = read_records(storage, Manifest, list(filter(is_manifest, self.files)))
        self.manifests = dict(sorted(manifests.items(), key=lambda item: item[1].finished_at))
        self._by_digest = defaultdict[str, list[tuple[str, str]]](list)
        for path, manifest in self.manifests.items():
            for digests in (*manifest.former, manifest.digests):
                for split, digest in digests.items():
                    self._by_digest[digest].append((path, split))
            if manifest.is_a_model:  # As an exported folder, it is known by its files.
                contents = {f.name: f"sha256:{f.sha256}" for f in manifest.output.files}
                self._by_digest[digest_of_files(sorted(contents.items()))].append((path, ""))

    @cached_property
    def runs(self) -> list[RunRecord]:
        return all_runs(self.storage)

    def uses_of(self, path: str) -> list[tuple[RunRecord, str, StepRecord]]:
        """Each run that built or reused it, with the step's name there."""
        return self._uses[identity_of(path)]

    @cached_property
    def _uses(self) -> defaultdict[str, list[tuple[RunRecord, str, StepRecord]]]:
        uses = defaultdict(list)
        for run in self.runs:
            for name, step in run.steps.items():
                uses[step.identity].append((run, name, step))
        return uses

    def with_digest(self, digest: str) -> list[str]:
        return [path for path, _ in self._by_digest.get(digest, ())]

    def latest(self, identity: str) -> str | None:
        return max((p for p in self.manifests if identity_of(p) == identity), default=None)

    def links_of(self, path: str) -> list[Link]:
        """Where several results have the same content, it has a link to each."""
        recipe, links = self.manifests[path].recipe, []
        for setting, value in [*recipe.settings.items(), *recipe.sources.items()]:
            for text in map(str, leaves(value)):
                digest, rest = text[:DIGEST_CHARACTERS], text[DIGEST_CHARACTERS:]
                for earlier, split in self._by_digest.get(digest, ()):
                    # `evaluate` names the whole dataset, and then the split.
                    own = rest if rest in self.manifests[earlier].output.subsets else ""
                    links.append(Link(setting, digest, earlier, split or own))
        return [link for link in dict.fromkeys(links) if link.path != path]

    def with_ancestors(self, paths: Iterable[str]) -> list[str]:
        found = list(dict.fromkeys(paths))
        for path in found:  # It grows meanwhile.
            found += dict.fromkeys(x.path for x in self.links_of(path) if x.path not in found)
        return found

    def is_whole(self, path: str) -> bool:
        return not self.storage.damaged(self.manifests[path].output.stored)

    def training_data(self, model_digest: str) -> list[Dataset] | None:
        """Also that of the models that it started from. None unless all of it is still here."""
        if not (paths := self.with_digest(model_digest)):
            return None
        copies = defaultdict[str, list[Link]](list)
        for link in self._taught_by(paths[-1], set()):
            copies[link.digest].append(link)
        found = [
            next((x for x in own[::-1] if self.is_whole(x.path)), None) for own in copies.values()
        ]
        datasets = [
            Dataset(self.storage, self.manifests[x.path].output, x.split or None)
            for x in found
            if x
        ]
        return datasets if found and all(found) else None

    def _taught_by(self, model: str, visited: set[str]) -> Iterator[Link]:
        visited.add(model)
        for link in self.links_of(model):
            if self.manifests[link.path].is_a_model:
                yield from () if link.path in visited else self._taught_by(link.path, visited)
            elif self.manifests[model].learnt_from(link.setting):
                yield link
