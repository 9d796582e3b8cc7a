from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cluster.listing import MISSING, File, look_up
from stages.sources.entry import Entry, Wanted
from stages.stage import Context


@dataclass(frozen=True)
class Source(ABC):
    """One layout of images and text."""

    files: Sequence[File]
    """Those that matter: a change to any other file in the folder changes nothing."""
    wanted: Wanted

    @abstractmethod
    def entries(self, context: Context) -> Iterator[Entry]: ...

    def has_texts(self) -> bool:
        """Whether the source has a place for captions, so that a sample without one is a fault."""
        return True

    def named_images(self) -> list[File]:
        """Image files that `files` refer to. `entries` finds them in `context.files["images"]`."""
        return []

    def image_folder(self, candidates: Sequence[str], names: Sequence[str]) -> str:
        """The folder that the user named, or else the first candidate with some of the images."""
        if self.wanted.image_folder:
            return self.wanted.image_folder
        for folder in candidates:
            files = look_up({name: f"{folder}/{name}" for name in names[:20]})
            if any(file.size != MISSING for file in files):
                return folder
        return candidates[0]
