"""What a stage is, and what it is given."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal, TypeVar

from cluster.listing import File, list_files
from cluster.session import Cluster
from cluster.storage import Storage, Stored, unique_name
from stages.errors import SettingsError
from stages.events import Log
from stages.output import Output
from stages.settings import Location, Reference, Settings, leaves

if TYPE_CHECKING:
    from stages.shards.dataset import Dataset

Kind = Literal["links", "dataset", "model", "scores"]
KINDS = {"links": "a list of links", "dataset": "a dataset", "model": "a model", "scores": "scores"}
DATA_KINDS = ("dataset", "links")
Leaf = TypeVar("Leaf")


@dataclass(frozen=True)
class Redo:
    """What to do again, though a finished run accepted it."""

    failures: bool = False
    """The samples that failed in a passing way."""
    tars: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Context:
    storage: Storage
    cluster: Cluster
    log: Log
    folder: str
    """The step's folder in storage. Every attempt at the same work gets the same one."""
    inputs: Mapping[str, Output] = field(default_factory=dict)
    """The outputs of the steps that the settings refer to, by step name."""
    files: Mapping[str, list[File]] = field(default_factory=dict)
    """What `Stage.source_files` listed, each with its content hash."""
    redo: Redo = field(default_factory=Redo)
    training_data: "Callable[[str], list[Dataset] | None]" = lambda model_digest: None
    """What a model, and those that it started from, trained on. None if the root does not know."""
    attempt: str = field(default_factory=unique_name)

    @property
    def attempt_folder(self) -> str:
        return f"{self.folder}/{self.attempt}"

    def path(self, name: str) -> str:
        """A place for one of this attempt's files, which no other attempt writes to."""
        return f"{self.attempt_folder}/{name}"

    def write(self, name: str, data: bytes) -> Stored:
        return self.storage.write(self.path(name), data)

    def dataset(self, reference: Reference) -> "Dataset":
        from stages.shards.dataset import Dataset

        return Dataset(self.storage, self.inputs[reference.step], reference.part)


class Stage(Settings):
    """A kind of work. Its fields are its settings; import heavy libraries inside `run`."""

    produces: ClassVar[Kind]
    takes: ClassVar[Mapping[str, Kind]] = {}
    """What the step named in a setting must produce, if not a dataset."""
    revision: ClassVar[int] = 1
    """Raise it when a change to the code changes results."""
    incidental: ClassVar[frozenset[str]] = frozenset()
    """Settings that do not affect the result, and so are no part of a step's identity."""
    alternatives: ClassVar[frozenset[str]] = frozenset()
    """Settings of which only one may be given, so that overriding one drops the others."""
    gives_labels: ClassVar[bool | None] = None
    """Whether its samples have classes, if that is known before it runs."""
    gives_pages: ClassVar[bool | None] = None
    """Likewise, whether they are pages with words and regions."""

    @abstractmethod
    def run(self, context: Context) -> Output: ...

    def source_files(self) -> dict[str, list[File]]:
        """The outside files that the result depends on, by setting."""
        files: dict[str, list[File]] = {}
        for setting, location in self.values_of(Location):
            files.setdefault(setting, []).extend(files_at(location, setting))
        return files

    def check_input(self, setting: str, reference: Reference, earlier: "Stage") -> None:
        """Refuses an earlier step that cannot serve here, before any work starts."""
        wanted = self.takes.get(setting, "dataset")
        if earlier.produces != wanted and not (wanted == "model" and earlier.gives_a_model()):
            made = f"{reference.step} makes {KINDS[earlier.produces]}"
            raise SettingsError(f"{made}; name a step that makes {KINDS[wanted]}.", setting)

    def input_digest(self, reference: Reference, output: Output) -> str:
        """Covers all that the stage reads of an earlier step."""
        return output.digest_of(reference.part)

    def cautions(self, stages: Mapping[str, "Stage"]) -> list[str]:
        """What is allowed but probably a mistake, given the pipeline's steps."""
        return []

    def split_names(self) -> list[str] | None:
        """The splits that later steps may name, or None if they are those of its input."""
        return []

    def gives_a_model(self) -> bool:
        return self.produces == "model"

    def workers_side_by_side(self) -> int | None:
        """The cores or GPUs that it needs beside other steps. None if it must have them all."""
        return 1

    def stores_shards(self) -> bool:
        """Whether it writes tars of its own, rather than an index into those of its input."""
        return False

    def values_of(self, kind: type[Leaf]) -> list[tuple[str, Leaf]]:
        """Each value of a type among the settings, with the setting that holds it."""
        return [
            (info.alias or name, leaf)
            for name, info in type(self).model_fields.items()
            for leaf in leaves(getattr(self, name))
            if isinstance(leaf, kind)
        ]


def files_at(location: str, setting: str) -> list[File]:
    try:
        files = list_files(location)
    except FileNotFoundError as error:
        raise SettingsError(f"{error}; correct the path.", setting) from error
    if not files:
        raise SettingsError(f"There is no file at {location}; correct the path.", setting)
    return files
