"""The pipeline file's `promote` and `schedule`."""

from datetime import UTC, datetime
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, model_validator

from stages.model_source import ModelName
from stages.settings import Settings


class Promotion(Settings):
    step: str
    """The `evaluate` step that judges its model."""
    metric: str
    """One of that step's, such as `zero_shot/top1`. For a loss or an error, lower is better."""
    margin: float = Field(0, ge=0)
    """By how much it must beat the champion. It must be better in any case."""
    floors: dict[str, float] = Field({})
    """Metrics, each with the worst value that is allowed."""
    baseline: ModelName | None = None
    """A model that it must also beat, such as `hf:google/siglip-base-patch16-224`."""
    alias: str = Field("champion", pattern=r"^[a-zA-Z][\w-]*$")
    """What the best version is called in the registry."""


class Schedule(Settings):
    cron: str
    """Minute, hour, day, month and weekday, as in `0 3 * * 1`."""
    time_zone: str = "UTC"
    """Such as `Europe/Paris`."""
    min_new_samples: int = Field(0, ge=0)
    """Wait until the training data has this many images that the last model did not see."""
    warm_start: bool = False
    """Start from the champion, not from scratch."""
    webhook: str | None = None
    """A URL that gets a JSON POST when a run fails. Write a secret one as `${NAME}`."""

    @model_validator(mode="after")
    def _can_be_kept(self) -> Self:
        from cronsim import CronSimError

        try:
            self.next_after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f"{self.cron!r} is no cron expression that comes due: {error}"
            ) from None
        except (KeyError, ValueError, OSError):
            raise ValueError(
                f"there is no time zone {self.time_zone}; write one as Europe/Paris"
            ) from None
        if self.webhook and not self.webhook.startswith(("http://", "https://", "${")):
            raise ValueError("webhook must be an http or https URL")
        return self

    def next_after(self, time: datetime) -> datetime:
        from cronsim import CronSim

        return next(CronSim(self.cron, time.astimezone(ZoneInfo(self.time_zone))))


ScheduleOrCron = Annotated[
    Schedule, BeforeValidator(lambda given: {"cron": given} if isinstance(given, str) else given)
]
