import json
import threading
from datetime import UTC, datetime, timedelta

import pytest

import pipeline
from pipeline.leases import claiming
from pipeline.loading import load
from pipeline.production.judging import contest, missed_floors
from pipeline.production.settings import Promotion, Schedule
from pipeline.production.ticks import last_due
from pipeline.quiet import redact
from tests.web import _Handler, reply

MONDAY = datetime(2027, 1, 4, 3, tzinfo=UTC)
WEEK = timedelta(days=7)
PROMOTE = {"step": "scores", "metric": "zero_shot/top1"}
UNTRAINED = {"model.lr": 1e-9, "model.max_steps": 1}


def define(project, **head):
    project.colours(each=3), project.colours("test", each=2, start=50)
    project.define(
        {"promote": PROMOTE, "schedule": "0 3 * * 1"} | head,
        data={"stage": "labels", "source": "photos"},
        test={"stage": "labels", "source": "test"},
        model={
            "stage": "pretrain",
            "method": "coca",
            "size": "tiny",
            "from": "data",
            "max_steps": 30,
        },
        scores={"stage": "evaluate", "model": "model", "from": "test"},
    )


def champion(project):
    name = load(project.file).name
    return project.mlflow().client.get_model_version_by_alias(name, "champion")


def tick(project, weeks, **overrides):
    return pipeline.tick(project.file, now=MONDAY + weeks * WEEK, overrides=overrides, quiet=True)


def test_three_ticks_promote_only_what_is_better_and_a_rollback_lasts(project):
    define(project)
    assert "version 1 promoted: it is the first" in tick(project, 0, **UNTRAINED).detail
    assert tick(project, 0.9, **UNTRAINED) is None
    runs = len(project.runs())
    assert tick(project, 1, **UNTRAINED).outcome == "unchanged"
    assert len(project.runs()) == runs

    project.colours(each=1, start=3)
    better = tick(project, 4.5)
    assert (better.due, better.detail[:41]) == (
        MONDAY + 4 * WEEK,
        "version 2 promoted: zero_shot/top1 of 1 b",
    )
    assert project.mlflow().client.get_run(better.run_id).data.metrics["data/processed"] == 3
    assert champion(project).tags["data.data"] == project.dataset().output.digest

    project.colours("test", each=1, start=60)
    worse = tick(project, 5, **UNTRAINED, **{"model.seed": 1})
    assert "version 3 refused" in worse.detail
    rescored = [run for run in project.runs() if run.info.run_name == "scores_of_champion"]
    assert [run.data.metrics["samples"] for run in rescored] == [6, 9]
    name = f"models:/{load(project.file).name}@champion"
    (answer,) = pipeline.predict(
        name, project.folder / "test/red/60.png", file=project.file, labels=["blue", "red"]
    )
    assert (str(champion(project).version), answer.label) == ("2", "red")
    assert project.run().promotion.status == "kept"

    assert pipeline.rollback(project.file).champion == "1"
    assert not project.run().promotion.is_new
    assert str(champion(project).version) == "1"
    status = pipeline.schedule_status(project.file, now=MONDAY + 5.5 * WEEK)
    assert ([own.outcome for own in status.ticks], status.next) == (
        ["ran", "unchanged", "ran", "ran"],
        MONDAY + 6 * WEEK,
    )


def test_a_floor_or_a_baseline_keeps_even_a_first_model_out_and_a_sweep_never_promotes(project):
    define(project)
    assert project.run(overrides={"sweep": {"model.seed": [0]}}).promotion is None
    pipeline.export(project.file, "model", project.folder / "good")
    for rule, words in (
        ({"floors": {"samples": 7}}, "misses its floor of 7"),
        ({"baseline": "./good"}, "of the baseline"),
    ):
        decision = project.run(overrides={"promote": PROMOTE | rule}).promotion
        assert (decision.status, decision.version, decision.champion) == ("refused", "1", None)
        assert words in decision.reason
    failed = project.run(expect_ok=False, overrides={"promote.metric": "zero_shot/top"}).promotion
    assert "Did you mean zero_shot/top" in failed.reason


def test_margins_and_directions():
    rule = Promotion(step="s", metric="top1", floors={"loss": 2})
    wins = [
        contest(rule, {"top1": 0.7}, "x", {"top1": theirs}, margin)[0]
        for theirs, margin in ((0.7, 0), (0.69, 0), (0.6, 0.1), (0.61, 0.1))
    ]
    assert wins == [False, True, True, False]
    assert [
        len(missed_floors(rule, {"top1": 0, "loss": loss})) for loss in (1, 2, 3, float("nan"))
    ] == [0, 0, 1, 1]


def test_it_waits_for_new_samples_and_a_new_champion_alone_trains_nothing(project):
    define(project, schedule={"cron": "0 3 * * 1", "min_new_samples": 5, "warm_start": True})
    assert tick(project, 0).trained.init is None
    assert tick(project, 1).outcome == "unchanged"
    project.colours(each=1, start=3)
    assert (waiting := tick(project, 2)).detail == "3 of 5 new samples", waiting
    project.colours(each=1, start=4)
    warm = tick(project, 3)
    assert (warm.outcome, warm.trained.init) == ("ran", f"models:/{load(project.file).name}/1")
    pipeline.rollback(project.file, to=2)
    assert tick(project, 4).outcome == "unchanged"


def test_schedulers_never_overlap_and_a_failure_calls_the_webhook(project, site, monkeypatch):
    received = []

    def post(request):
        received.append(json.loads(request.rfile.read(int(request.headers["Content-Length"]))))
        reply()(request)

    monkeypatch.setattr(_Handler, "do_POST", post, raising=False)
    monkeypatch.setenv("HOOK", site.url("secret-path"))
    head = {"schedule": {"cron": "0 3 * * 1", "webhook": "${HOOK}"}}
    project.define(head, data={"stage": "labels", "source": "absent"})
    with claiming(load(project.file), "schedule", wait=True):
        assert tick(project, 0) is None
    results = []
    schedulers = [
        threading.Thread(target=lambda: results.append(tick(project, 0))) for _ in range(3)
    ]
    [own.start() for own in schedulers], [own.join() for own in schedulers]
    assert [own.outcome for own in results if own] == ["failed"]
    assert ["does not exist" in body["text"] for body in received] == [True]
    assert not any(b"secret-path" in path.read_bytes() for path in project.root.rglob("*.json"))


@pytest.mark.parametrize(
    "day", [datetime(2027, 3, 27, tzinfo=UTC), datetime(2027, 10, 30, tzinfo=UTC)]
)
def test_a_time_that_the_clocks_skip_or_repeat_comes_once(day):
    schedule = Schedule(cron="30 2 * * *", time_zone="Europe/Paris")
    times = (day + timedelta(hours=12, minutes=10 * n) for n in range(6 * 24))
    days = sorted(due.day for due in {last_due(schedule, now) for now in times})
    assert days == [day.day, day.day + 1]


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"promote": PROMOTE | {"step": "data"}}, "data does not score a model"),
        ({"promote": PROMOTE | {"margn": 1}}, "Did you mean margin?"),
        ({"schedule": "0 3 31 2 *"}, "no cron expression"),
        ({"schedule": {"cron": "0 3 * * 1", "time_zone": "Paris"}}, "no time zone Paris"),
        (
            {"schedule": {"cron": "0 3 * * 1", "warm_start": True}, "promote": None},
            "needs a `promote`",
        ),
    ],
)
def test_wrong_settings_are_refused_at_planning(project, head, message):
    define(project, **head)
    with pytest.raises(pipeline.SettingsError, match=message):
        pipeline.plan(project.file)


def test_the_commands(standalone):
    standalone.define({"schedule": "* * * * *"}, data={"stage": "labels", "source": "absent"})
    assert (
        standalone.command("schedule", "pipeline.yaml", "--once", "--json", code=1)["tick"][
            "outcome"
        ]
        == "failed"
    )
    assert "failed" in standalone.command("schedule", "pipeline.yaml", "--status")
    assert "no champion" in standalone.command("rollback", "pipeline.yaml", code=2)


def test_passwords_and_signatures_are_hidden():
    url = "https://ann:pw@host/a.jpg?w=1&X-Amz-Signature=abc&amp;sig=def and more"
    assert redact(url) == "https://ann:***@host/a.jpg?w=1&X-Amz-Signature=***&amp;sig=*** and more"
