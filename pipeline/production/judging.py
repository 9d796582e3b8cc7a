"""Whether a model deserves the alias."""

from collections.abc import Mapping

from cluster.errors import Failure
from pipeline.metrics import gain
from pipeline.production.settings import Promotion
from stages.errors import suggest

Scores = Mapping[str, float]


def missed_floors(rule: Promotion, scores: Scores) -> list[str]:
    for metric in (rule.metric, *rule.floors):
        if metric not in scores:
            raise Failure(f"{rule.step} has no metric {metric}. {suggest(metric, scores)}")
    return [
        f"{metric} is {scores[metric]:.4g}, which misses its floor of {floor:g}"
        for metric, floor in rule.floors.items()
        if not gain(metric, scores[metric], floor) >= 0
    ]


def contest(
    rule: Promotion, scores: Scores, rival: str, theirs: Scores, margin: float
) -> tuple[bool, str]:
    """Whether it wins, and in words."""
    ours, other = scores[rule.metric], theirs[rule.metric]
    lead = round(gain(rule.metric, ours, other), 12)
    wins = lead > 0 and lead >= margin
    verdict = "beats" if wins else "does not beat"
    by = f" by the margin of {margin:g}" if margin else ""
    return wins, f"{rule.metric} of {ours:.4g} {verdict} the {other:.4g} of {rival}{by}"
