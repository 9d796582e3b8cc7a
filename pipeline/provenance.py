"""What a run records of itself, so that it can be made again."""

import sys
from pathlib import Path

import yaml

from pipeline.spec import Pipeline, Step

PIPELINE, PACKAGES = "pipeline.yaml", "requirements.txt"


def resolved_file(pipeline: Pipeline, steps: list[Step]) -> str:
    """With all overrides and defaults, and absolute paths. Not `tracking`, which may be secret."""
    head = {"name": pipeline.name, "root": pipeline.storage.root}
    written = {step.name: {"stage": step.stage_name} | step.settings for step in steps}
    return yaml.safe_dump(head | {"steps": written}, sort_keys=False, allow_unicode=True)


def package_versions() -> str:
    # By the folders' names: parsing each package's metadata would hold up every run.
    folders = (own for own in sys.path if "thirdparty_files" not in own)  # Ray adds its copies.
    found = (path.stem for folder in folders for path in Path(folder).glob("*.dist-info"))
    return "".join(sorted({name.lower().replace("-", "==") + "\n" for name in found}))
