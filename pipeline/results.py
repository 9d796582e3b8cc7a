"""What came of a run. `--json` prints exactly this."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class StepResult:
    status: Literal["ran", "cached", "failed", "skipped"]
    run_id: str | None = None
    """Of a cached step: the run that built it."""
    output: str | None = None
    """The folder or URL that holds its files."""
    metrics: dict[str, int | float] = field(default_factory=dict)
    digest: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class RunResult:
    run_id: str | None
    tracking_uri: str
    steps: dict[str, StepResult]

    @property
    def ok(self) -> bool:
        return all(step.status in ("ran", "cached") for step in self.steps.values())
