import os

from pipeline.loading import Overrides, load
from pipeline.planner import finished_output
from stages.errors import SettingsError
from stages.settings import Reference
from stages.shards.dataset import Dataset


def dataset(
    file: str | os.PathLike[str], step: str, *, overrides: Overrides | None = None
) -> Dataset:
    """A finished step's samples, or those of `STEP.SPLIT`, to read or to give to a `Loader`."""
    pipeline, reference = load(file, overrides), Reference(step)
    if pipeline.step(reference.step).stage.produces != "dataset":
        raise SettingsError(f"{reference.step} makes no dataset.")
    return Dataset(pipeline.storage, finished_output(pipeline, reference), reference.part)
