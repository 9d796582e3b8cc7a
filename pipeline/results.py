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
class Decision:
    """About a version of the pipeline's registered model."""

    status: str
    """`promoted`, `refused`, `kept`, `rolled back`, `skipped` or `failed`."""
    reason: str
    version: str | None = None
    champion: str | None = None
    """The version that had the alias afterwards."""
    is_new: bool = True
    """False if an earlier run decided the same case."""

    def __str__(self) -> str:
        subject = f"version {self.version}" if self.version else "promotion"
        return f"{subject} {self.status}: {self.reason}"


@dataclass(frozen=True)
class Variant:
    settings: dict[str, object]
    run_id: str | None
    steps: dict[str, StepResult]

    @property
    def ok(self) -> bool:
        return _all_done(self.steps)


@dataclass(frozen=True)
class RunResult:
    run_id: str | None
    """None for a sweep, whose variants each have their own."""
    tracking_uri: str
    steps: dict[str, StepResult]
    """Of a sweep: those that its variants share."""
    variants: list[Variant] = field(default_factory=list)
    promotion: Decision | None = None

    @property
    def ok(self) -> bool:
        if self.promotion and self.promotion.status == "failed":
            return False
        return _all_done(self.steps) and all(variant.ok for variant in self.variants)


def _all_done(steps: dict[str, StepResult]) -> bool:
    return all(step.status in ("ran", "cached") for step in steps.values())
