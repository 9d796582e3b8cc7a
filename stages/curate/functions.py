"""A user's own function, named as `module:function`."""

import io
import os
import runpy
from collections.abc import Callable
from typing import Any, Self

from cluster.errors import Failure
from cluster.storage import Storage
from stages.settings import Location


class Function(Location):
    """The module is a file beside the pipeline file, and its content enters the step's identity."""

    @classmethod
    def parse(cls, text: str, folder: str) -> Self:
        module, colon, name = text.rpartition(":")
        if not (colon and module and name.isidentifier()):
            raise ValueError(f"write {text!r} as MODULE:FUNCTION, such as rules:keep")
        file = module if module.endswith(".py") else module.replace(".", "/") + ".py"
        return cls(f"{os.path.normpath(os.path.join(folder, file))}:{name}")

    @property
    def file(self) -> str:
        return self.rpartition(":")[0]

    @property
    def name(self) -> str:
        return self.rpartition(":")[2]

    @property
    def portable(self) -> str:
        return self.name

    def load(self) -> Callable[[Any], Any]:
        """From the file as it is now: an import would keep what an earlier run saw."""
        try:
            function = runpy.run_path(self.file)[self.name]
        except Exception as error:
            raise Failure(f"Cannot load {self.name} from {self.file}: {error!r}") from error

        def call(argument: Any) -> Any:
            try:
                return function(argument)
            except Exception as error:
                subject = argument["source"] if isinstance(argument, Sample) else "a caption"
                raise Failure(f"{self.name} raised {error!r} on {subject}.") from error

        return call


class Sample(dict[str, Any]):
    """A row's columns. Its picture is read only if `image` is asked for."""

    storage: Storage

    def __missing__(self, name: str) -> Any:
        if name != "image":
            raise KeyError(name)
        from PIL import Image

        from cluster.storage import Span, read

        span = Span(self.storage.url(self["tar"]), self["offset"], self["size"])
        return Image.open(io.BytesIO(read(span)))
