"""Which samples each MLflow artifact shows, so that a takedown can remove just those artifacts."""

from collections.abc import Set

from pipeline.spec import Pipeline
from stages.events import Artifact
from stages.hashing import digest
from stages.output import Record, overwrite, read_records

FOLDER = "previews"
REPORTS = "reports"
"""In the local state folder."""


class Preview(Record):
    tracking: str
    run_id: str
    name: str
    shows: list[str]


def note_preview(pipeline: Pipeline, run_id: str, artifact: Artifact) -> None:
    if artifact.shows:
        tracking, shows = pipeline.tracking_digest, sorted(set(artifact.shows))
        preview = Preview(tracking=tracking, run_id=run_id, name=artifact.name, shows=shows)
        overwrite(pipeline.storage, f"{FOLDER}/{digest([run_id, artifact.name])}.json", preview)


def remove_previews(pipeline: Pipeline, marks: Set[str]) -> list[str]:
    """Returns the runs in other tracking stores, which it cannot reach, that still show them."""
    from pipeline.experiment import Experiment

    storage, experiment, elsewhere = pipeline.storage, Experiment.open(pipeline), []
    for path, preview in read_records(storage, Preview, storage.records(FOLDER)).items():
        if marks.isdisjoint(preview.shows):
            continue
        if preview.tracking == pipeline.tracking_digest:
            experiment.remove_artifact(preview.run_id, preview.name)
            storage.remove(path)
        else:
            elsewhere.append(f"{preview.run_id}/{preview.name}")
    return elsewhere
