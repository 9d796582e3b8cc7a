from pathlib import Path

import pytest
import yaml

import pipeline
from tests.helpers import statuses

MODEL = {"stage": "pretrain", "method": "coca", "from": "data", "max_steps": 12, "batch_size": 8}
TRAINING = {
    "data": {"stage": "labels", "source": "photos"},
    "model": MODEL,
    "scores": {"stage": "evaluate", "model": "model", "from": "data"},
}
SCORE = """\
import time
from pathlib import Path
from stages.output import Output
from stages.settings import Reference
from stages.stage import Stage


class Score(Stage):
    produces = "scores"
    of: Reference
    level: float = 0
    seed: int = 0
    meeting: str = ""

    def run(self, context):
        if self.meeting:  # Each waits until the other has started.
            Path(self.meeting, str(self.level)).touch()
            for _ in range(600):
                if len(list(Path(self.meeting).glob("?.0"))) == 2:
                    break
                time.sleep(0.1)
            else:
                raise OSError("alone")
        if self.level < 0:
            raise OSError("too low")
        top1 = self.level + self.seed / 10
        return Output(digest="d", metrics={"task/top1": top1, "loss": self.level})
"""


def define(project, sweep=None, **settings):
    project.colours(each=2)
    project.write("sweep_score.py", SCORE)
    scores = {"stage": "sweep_score:Score", "of": "data"} | settings
    project.define({"sweep": sweep}, data=TRAINING["data"], scores=scores)


def parents(project):
    return {r.info.run_id: r for r in project.runs() if "mlflow.parentRunId" not in r.data.tags}


def test_variants_share_data_train_side_by_side_and_can_be_plotted(project):
    project.colours(each=4)
    project.define({"sweep": {"model.lr": ["1e-2", 0.01, 1e-6], "model.seed": [0, 1]}}, **TRAINING)
    assert list(pipeline.plan(project.file))[:2] == ["data", "model[lr=0.01 seed=0]"]
    result = project.run()
    assert sorted(variant.steps["data"].status for variant in result.variants) == ["cached"] * 3 + [
        "ran"
    ]
    assert statuses(result) == {"data": "ran"}
    runs = parents(project)
    for variant in result.variants:
        logged = runs[variant.run_id].data
        assert {key: float(logged.params[key]) for key in variant.settings} == variant.settings
        assert (
            logged.metrics["scores/zero_shot/top1"]
            == variant.steps["scores"].metrics["zero_shot/top1"]
        )
    (ranking,) = pipeline.compare(project.file)
    assert [(entry.settings, len(entry.run_ids)) for entry in ranking.entries] == [
        ({"model.lr": 0.01}, 2),
        ({"model.lr": 1e-6}, 2),
    ]
    assert (
        "1e-06" in Path(pipeline.report(project.file)).read_text().partition('id="comparison"')[2]
    )
    one = {"sweep": None, "model.lr": 0.01}
    assert not any(item.models for item in pipeline.gc(project.file, overrides=one).garbage)
    pipeline.gc(project.file, overrides=one, keep=0, yes=True)
    assert len(project.mlflow().client.search_logged_models([project.mlflow().id])) == 1


def test_variants_really_overlap(project, tmp_path):
    define(project, meeting=str(tmp_path))
    assert pipeline.sweep(project.file, {"scores.level": [1, 2]}, parallel=2, quiet=True).ok


def test_a_failure_stops_no_other_and_a_rerun_does_only_what_is_missing(project):
    define(project, [{"scores.level": [-1, 1]}, {"scores.seed": 3}])
    first = project.run(expect_ok=False)
    assert [variant.ok for variant in first.variants] == [False, True, True]
    assert first.variants[2].settings == {"scores.level": 0, "scores.seed": 3}
    again = pipeline.sweep(project.file, [{"scores.level": [1, 2]}, {"scores.seed": 3}], quiet=True)
    assert [variant.steps["scores"].status for variant in again.variants] == [
        "cached",
        "ran",
        "cached",
    ]
    assert again.variants[0].run_id == first.variants[1].run_id
    assert len(parents(project)) == 4


def test_a_variant_that_a_plain_run_already_built_still_gets_its_row(project):
    define(project)
    project.run()
    (variant,) = pipeline.sweep(project.file, {"scores.level": [0]}, quiet=True).variants
    assert parents(project)[variant.run_id].data.params["scores.level"] == "0.0"


def test_an_override_pins_its_axis(project):
    define(project, {"scores.level": [1, 2], "scores.seed": [0, 1]})
    variants = project.run(overrides={"scores.level": 5}).variants
    assert [variant.steps["scores"].metrics["task/top1"] for variant in variants] == [5, 5.1]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"scores.levle": [1]}, r"pipeline.yaml:\d+: sweep scores.levle: .*Did you mean level\?"),
        ({"score.level": [1]}, "Did you mean scores?"),
        ({"scores.level": [1, "high"]}, "is high, but"),
        ({"scores.level": []}, "cannot be swept"),
        ({"data.shard_size": [1, 2]}, "does not affect the result"),
        ({"root": ["a"]}, "cannot be swept"),
        ("scores.level", "write it as"),
        ({"scores.level": list(range(40)), "scores.seed": list(range(40))}, "over 1,000"),
    ],
)
def test_a_wrong_sweep_is_refused_at_planning(project, sweep, message):
    define(project, sweep)
    for call in (pipeline.plan, pipeline.run):
        with pytest.raises(pipeline.SettingsError, match=message):
            call(project.file)
    assert not project.root.exists()


def test_compare_averages_seeds_and_keeps_other_data_apart(project):
    define(project, {"scores.level": [1, 2], "scores.seed": [0, 2]})
    first = project.run()
    project.colours(each=1, start=9)
    project.run(overrides={"sweep": None, "scores.level": 9})
    newer, older = pipeline.compare(project.file)
    assert [len(newer.entries), newer.data == older.data] == [1, False]
    assert [row[:3] for row in older.cells] == [
        ["scores.level", "task/top1", "seeds"],
        ["2", "2.100 ± 0.141", "2"],
        ["1", "1.100 ± 0.141", "2"],
    ]
    project.mlflow().client.delete_run(first.variants[0].run_id)
    best = pipeline.compare(project.file, metrics=["loss"])[1].entries[0]
    assert (best.settings, best.run_ids) == ({"scores.level": 1}, [first.variants[1].run_id])


def test_compare_takes_neither_other_samples_for_a_seed_nor_a_seed_for_a_setting(project):
    project.colours(each=2), project.colours("test", each=1, start=9)
    project.define(
        raw=TRAINING["data"],
        test={"stage": "labels", "source": "test"},
        data={"stage": "curate", "from": "raw"},
        model=MODEL | {"max_steps": 1, "batch_size": 4, "validation": "test"},
        scores={"stage": "evaluate", "model": "model", "from": "test"},
    )
    pipeline.sweep(project.file, {"data.min_bytes": [0, 1]}, quiet=True)  # It drops nothing.
    pipeline.forget(project.file, "red/0.png", yes=True)
    project.run(overrides={"model.validation": "raw"})
    (ranking,) = pipeline.compare(project.file)
    assert [len(entry.run_ids) for entry in ranking.entries] == [1, 1, 1]
    assert len({entry.settings["raw.samples"] for entry in ranking.entries}) == 2
    assert len(pipeline.compare(project.file, metrics=["val/loss"])) == 2


def test_a_run_is_reproduced_from_its_id_alone(project, tmp_path):
    project.colours(each=4)
    clean = {"stage": "curate", "from": "data", "rewrite": {"a": ""}, "where": "width > 1"}
    project.define(**TRAINING | {"clean": clean})
    past = project.run(overrides={"sweep": {"model.lr": [0.002, 0.003]}}).variants[0]
    client = project.mlflow().client
    assert (
        "\ntorch=="
        in Path(client.download_artifacts(past.run_id, "requirements.txt", tmp_path)).read_text()
    )
    saved = Path(client.download_artifacts(past.run_id, "pipeline.yaml", tmp_path))
    assert yaml.safe_load(saved.read_text())["steps"]["model"]["warmup"] == 0.05
    assert {step.action for step in pipeline.plan(saved).values()} == {"reuse"}

    project.define(data=TRAINING["data"])
    project.file = project.folder.rename(tmp_path / "moved") / project.file.name
    fresh = {"root": str(tmp_path / "fresh")}
    again = pipeline.reproduce(
        project.file, past.steps["model"].run_id, overrides=fresh, quiet=True
    )
    assert set(statuses(again).values()) == {"ran"}
    assert again.steps["model"].digest == past.steps["model"].digest


def test_the_commands(project):
    define(project)
    swept = project.command(
        "sweep", "pipeline.yaml", "scores.level=1,2", "--parallel", "1", "--json"
    )
    assert [own["settings"] for own in swept["variants"]] == [{"scores.level": n} for n in (1, 2)]
    best = project.command("compare", "pipeline.yaml").splitlines()[2].split()
    assert best == ["2", "2.000", "1", swept["variants"][1]["run_id"]]
    again = project.command("reproduce", "pipeline.yaml", best[-1], "--json")
    assert again["steps"]["scores"]["metrics"]["task/top1"] == 2
