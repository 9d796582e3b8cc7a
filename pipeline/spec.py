"""A pipeline, checked and with its steps in order."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cluster.storage import Storage, is_local
from pipeline.document import Document
from pipeline.production.settings import Promotion, Schedule
from pipeline.quiet import redact
from stages.errors import SettingsError, suggest
from stages.hashing import digest
from stages.settings import Reference
from stages.stage import Stage

STATE_FOLDER = ".shardmill"


@dataclass(frozen=True)
class Step:
    name: str
    stage_name: str
    stage: Stage
    pinned: dict[str, str] = field(default_factory=dict)
    """The registered version that a setting names. The stage sees only a folder with its files."""

    @property
    def settings(self) -> dict[str, Any]:
        """With the defaults."""
        return self.stage.model_dump(mode="json", by_alias=True, exclude_none=True) | self.pinned

    @property
    def chosen(self) -> dict[str, Any]:
        return self.stage.chosen() | self.pinned

    @property
    def needs(self) -> list[str]:
        return list(dict.fromkeys(ref.step for _, ref in self.stage.values_of(Reference)))


@dataclass(frozen=True)
class Pipeline:
    name: str
    folder: Path
    storage: Storage
    tracking: str | None
    """None for the embedded database."""
    steps: dict[str, Step]
    """Each after those that it needs."""
    document: Document
    promotion: Promotion | None = None
    schedule: Schedule | None = None
    varied: dict[str, object] = field(default_factory=dict)
    """Of a sweep's variant: the settings that the sweep varies, by `STEP.KEY`."""

    @property
    def title(self) -> str:
        """Its run's name, short enough for MLflow's table."""
        names = [key.rpartition(".")[2] for key in self.varied]
        keys = names if len(set(names)) == len(names) else self.varied
        pairs = zip(keys, map(shown, self.varied.values()), strict=True)
        return " ".join(map("=".join, pairs)) or self.name

    @property
    def local_state(self) -> Path:
        """For what must lie on this machine's disk, wherever the root is."""
        root = self.storage.root
        return Path(root) if is_local(root) else self.folder / STATE_FOLDER

    @property
    def tracking_uri(self) -> str:
        return self.tracking or f"sqlite:///{self.local_state / 'mlflow.db'}"

    @property
    def tracking_digest(self) -> str:
        """Tells one tracking store from another, and holds no secret."""
        return digest(self.tracking)

    @property
    def name_digest(self) -> str:
        """For its own folders in a root that other pipelines may share."""
        return digest(self.name)[:16]

    @property
    def promoted_step(self) -> Step:
        """The step whose model `promote` judges: the one that is scored, or a fine-tuned copy."""
        judge = self.step(self.promotion.step if self.promotion else "")
        steps = [judge, *(self.steps[name] for name in judge.needs)]
        for step in steps if judge.stage.produces == "scores" else ():
            if step.stage.gives_a_model():
                return step
        raise SettingsError(f"{judge.name} does not score a model that this pipeline trains.")

    @property
    def trained_step(self) -> Step:
        """The last one that trains on the way to `promote`, or in the file."""
        steps = self.until(self.promotion.step if self.promotion else None)
        for step in reversed(steps):
            if step.stage.produces == "model":
                return step
        raise SettingsError("no step trains a model.")

    def step(self, name: str) -> Step:
        if name not in self.steps:
            raise SettingsError(f"There is no step {name}. {suggest(name, self.steps)}")
        return self.steps[name]

    def until(self, *names: str | None) -> list[Step]:
        """Some steps and all that they need; every step if none is named."""
        wanted = {self.step(name).name for name in names if name is not None} or set(self.steps)
        for step in reversed(self.steps.values()):
            if step.name in wanted:
                wanted.update(step.needs)
        return [step for step in self.steps.values() if step.name in wanted]

    def locate(self, step: str, error: SettingsError) -> SettingsError:
        """The same error, with the line of the step's setting."""
        keys: Iterable[str] = filter(None, ("steps", step, error.setting))
        return self.document.error(list(keys), f"{step}: {error}")


def shown(value: object) -> str:
    """A setting's value, briefly."""
    if value in (None, {}, []):
        return "default"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, dict):
        return ",".join(f"{key}:{shown(own)}" for key, own in value.items())
    return ",".join(map(shown, value)) if isinstance(value, list) else redact(str(value))
