"""Registers a run's model, and gives it the alias if it is better. Each case is judged once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cluster.errors import Failure
from pipeline.leases import claiming
from pipeline.manifests import Manifest
from pipeline.models.card import model_card
from pipeline.production import decisions
from pipeline.production.judging import Scores, contest, missed_floors
from pipeline.production.settings import Promotion
from pipeline.quiet import redact
from pipeline.registry import PREFIX, pin
from pipeline.results import Decision, StepResult
from pipeline.spec import Pipeline, Step
from pipeline.tracking import Tracker
from stages.hashing import digest
from stages.settings import Location

if TYPE_CHECKING:
    from pipeline.experiment import Experiment
    from pipeline.production.versions import Versions


@dataclass(frozen=True)
class Promoter:
    pipeline: Pipeline
    rule: Promotion
    manifests: Mapping[str, Manifest]
    tracker: Tracker
    run_step: Callable[[Step], StepResult]

    def decide(self) -> Decision:
        pipeline, rule = self.pipeline, self.rule
        if rule.step not in self.manifests:
            return Decision("skipped", f"{rule.step} has no scores")
        case = digest([self.manifests[rule.step].recipe.identity, rule.chosen(), pipeline.tracking])
        if earlier := decisions.recall(pipeline, case):
            return replace(earlier, is_new=False)
        try:
            with claiming(pipeline, "promotion", wait=True):
                decision = decisions.recall(pipeline, case) or self._judge()
                decisions.record(pipeline, case, decision)
        except Failure as error:
            return Decision("failed", redact(str(error)))
        return decision

    def _judge(self) -> Decision:
        self.tracker.open()
        scores = self.manifests[self.rule.step].output.metrics
        faults = missed_floors(self.rule, scores)
        version = self.tracker.call(self._register)
        champion = self.tracker.call(lambda experiment: self._versions(experiment).champion())
        holder = str(champion.version) if champion else None
        if holder == version:
            return Decision("kept", f"it is the {self.rule.alias} already", version, holder)
        contests = [] if faults else self._contests(scores, holder)
        faults += [words for wins, words in contests if not wins]
        reasons = (
            faults or [words for _, words in contests] or [f"it is the first {self.rule.alias}"]
        )
        status, best = ("refused", holder) if faults else ("promoted", version)
        decision = Decision(status, "; ".join(reasons), version, best)
        self.tracker.call(lambda experiment: self._apply(experiment, decision, holder))
        return decision

    def _contests(self, scores: Scores, holder: str | None) -> list[tuple[bool, str]]:
        rule, contests = self.rule, []
        if holder:
            folder, name = pin(self.pipeline, f"{PREFIX}{self.pipeline.name}/{holder}")
            theirs = self._score(rule.alias, Location(folder), {"model": name})
            contests.append(contest(rule, scores, f"version {holder}", theirs, rule.margin))
        if rule.baseline:
            theirs = self._score("baseline", rule.baseline, {})
            contests.append(contest(rule, scores, "the baseline", theirs, margin=0))
        return contests

    def _score(self, role: str, model: str, pinned: dict[str, str]) -> Scores:
        """As a step like any other, so that it is scored again only if the data has changed."""
        judge = self.pipeline.steps[self.rule.step]
        stage = judge.stage.model_copy(update={"model": model})
        result = self.run_step(Step(f"{judge.name}_of_{role}", judge.stage_name, stage, pinned))
        if result.error:
            raise Failure(f"The {role} could not be scored: {result.error}")
        return result.metrics

    def _register(self, experiment: "Experiment") -> str:
        from pipeline.models.publishing import publish_model

        step = self.pipeline.promoted_step
        outputs = {name: manifest.output for name, manifest in self.manifests.items()}
        card, output = model_card(self.pipeline, step, outputs), outputs[step.name]
        # The run that built it may have been deleted, or be in another store.
        runs = filter(None, [self.manifests[step.name].run_id, self.tracker.run_id])
        logged = next(filter(None, (publish_model(experiment, run, output, card) for run in runs)))
        data = [own.name for own in self.pipeline.until(step.name) if outputs[own.name].subsets]
        tags = {f"data.{name}": outputs[name].digest for name in data}
        return self._versions(experiment).register(logged, output.digest, card, tags)

    def _apply(self, experiment: "Experiment", decision: Decision, holder: str | None) -> None:
        from pipeline.production.versions import DECISION, REPLACED

        versions, version = self._versions(experiment), decision.version or ""
        words = f"{decision.status}: {decision.reason}"
        versions.tag(version, DECISION, words)
        experiment.log_tags(self.tracker.run_id or "", {DECISION: f"version {version} {words}"})
        if decision.status == "promoted":
            if holder:
                versions.tag(version, REPLACED, holder)
            versions.crown(version)

    def _versions(self, experiment: "Experiment") -> "Versions":
        from pipeline.production.versions import Versions

        return Versions(experiment, self.rule.alias)
