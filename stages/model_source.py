"""A setting that names a model."""

import posixpath
from typing import TYPE_CHECKING, Annotated

from pydantic import Discriminator, Field, Tag

from cluster.errors import Failure
from cluster.listing import File
from cluster.storage import Span, read
from stages.errors import SettingsError
from stages.hashing import digest
from stages.settings import Location, Reference
from stages.stage import Context, files_at

if TYPE_CHECKING:
    from stages.models.method import Model

MODEL_FILES = ("model.safetensors", "config.json", "tokenizer.json")
SMALL_BYTES = 200 << 20


def _kind(value: object) -> str:
    return "hub" if str(value).startswith("hf:") else "folder" if "/" in str(value) else "step"


ModelName = Annotated[
    Annotated[Reference, Tag("step")]
    | Annotated[Location, Tag("folder")]
    | Annotated[str, Field(min_length=4), Tag("hub")],
    Discriminator(_kind),
]
"""A step, an exported folder, or `hf:ORG/NAME`. The pipeline turns `models:/` into a folder."""

ModelPlace = dict[str, str] | str
"""The URL of each file, or a Hugging Face repository."""


def model_source_files(setting: str, name: str | None) -> dict[str, list[File]]:
    if not isinstance(name, Location):
        return {}
    try:
        files = [file for file in files_at(name, setting) if file.name in MODEL_FILES]
    except SettingsError as error:
        raise SettingsError(
            f"{error} A Hugging Face model is written hf:ORG/NAME.", setting
        ) from None
    for missing in set(MODEL_FILES) - {file.name for file in files}:
        raise SettingsError(f"{name} has no {missing}; name an exported model.", setting)
    return {setting: files}


def place_of(name: str, context: Context) -> ModelPlace:
    if isinstance(name, Reference):
        return {
            file.name: context.storage.url(file.path) for file in context.inputs[name.step].files
        }
    if isinstance(name, Location):
        return place_in(name)
    return name.removeprefix("hf:")


def place_in(folder: str) -> ModelPlace:
    return {file: posixpath.join(folder, file) for file in MODEL_FILES}


def digest_of_model(name: str, context: Context, setting: str) -> str:
    """The same for a step's model and for its export."""
    if isinstance(name, Reference):
        return digest([file.sha256 for file in context.inputs[name.step].files])
    if isinstance(name, Location):
        contents = {file.name: file.content for file in context.files[setting]}
        return digest([contents[file].removeprefix("sha256:") for file in MODEL_FILES])
    return digest(name)


def is_small(name: str, context: Context, setting: str) -> bool:
    """Whether every core can have a copy of its own."""
    if isinstance(name, Reference):
        return sum(file.size for file in context.inputs[name.step].files) <= SMALL_BYTES
    return isinstance(name, Location) and sum(f.size for f in context.files[setting]) <= SMALL_BYTES


def load_from(place: ModelPlace) -> "Model":
    from safetensors import SafetensorError

    from stages.models.files import load_model

    if isinstance(place, str):
        from stages.models.clip import Clip

        return Clip.from_hub(place)
    try:
        return load_model(lambda name: read(Span(place[name])))
    except (SafetensorError, ValueError, RuntimeError) as error:
        raise Failure(f"The model's files are damaged: {str(error).splitlines()[0]}") from error
