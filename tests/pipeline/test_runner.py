import json
import shutil
from itertools import count

import pytest
import webdataset

import pipeline
from stages.errors import SettingsError
from stages.hashing import digest_of_text
from stages.shards.splits import DEFAULT_SPLITS, split_of
from tests.helpers import Project, picture, statuses


def define(project, **model):
    project.define(
        data={"stage": "labels", "source": "photos", "splits": {"train": 0.7, "test": 0.3}},
        model={"stage": "pretrain", "method": "coca", "from_": "data.train", "max_steps": 30}
        | model,
        scores={
            "stage": "evaluate",
            "model": "model",
            "from_": "data.test",
            "tasks": ["zero_shot", "retrieval"],
        },
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory, shared_services):
    project = Project(tmp_path_factory.mktemp("trained") / "project", shared_services)
    project.colours(each=20)
    project.write("photos/red/junk.png", "junk")
    define(project)
    project.first = project.run()
    return project


def test_the_model_learns(trained):
    assert trained.first.steps["scores"].metrics["zero_shot/top1"] == 1


def test_an_unchanged_pipeline_returns_the_stored_ids(trained):
    again = trained.run()
    assert set(statuses(again).values()) == {"cached"}
    assert again.run_id == trained.first.run_id
    assert all(
        step.run_id == trained.first.steps[name].run_id for name, step in again.steps.items()
    )


def test_a_new_learning_rate_reruns_only_training_and_what_follows(trained):
    trained.run()
    plan = pipeline.plan(trained.file, overrides={"model.lr": 0.005})
    assert [(step.action, step.reason) for step in plan.values()] == [
        ("reuse", "unchanged"),
        ("run", "lr changed"),
        ("run", "follows model"),
    ]
    result = trained.run(overrides={"model.lr": 0.005})
    assert statuses(result) == {"data": "cached", "model": "ran", "scores": "ran"}
    children = [r for r in trained.runs() if r.data.tags.get("mlflow.parentRunId") == result.run_id]
    reused = next(run for run in children if run.info.run_name == "data")
    assert reused.data.tags["shardmill.built_by"] == trained.first.steps["data"].run_id


def test_placement_and_names_are_no_part_of_an_identity(trained):
    placed = {
        "model.workers": 2,
        "model.checkpoint_every": 5,
        "model.seed": 0,
        "data.shard_size": 3,
    }
    assert set(statuses(trained.run(overrides=placed)).values()) == {"cached"}
    renamed = trained.write("renamed.yaml", trained.file.read_text().replace("data", "pictures"))
    assert {step.action for step in pipeline.plan(renamed).values()} == {"reuse"}


def test_mlflow_has_a_child_run_for_each_step(trained):
    client, first = trained.mlflow().client, trained.first
    parent = client.get_run(first.run_id)
    data, model, scores = (client.get_run(step.run_id) for step in first.steps.values())
    assert {run.info.status for run in (parent, data, model, scores)} == {"FINISHED"}
    assert {run.data.tags["mlflow.parentRunId"] for run in (data, model, scores)} == {first.run_id}
    assert (model.data.params["max_steps"], parent.data.params["model.max_steps"]) == ("30", "30")
    assert (
        parent.data.metrics["scores/zero_shot/top1"] == scores.data.metrics["zero_shot/top1"] == 1
    )
    assert len({point.step for point in client.get_metric_history(model.info.run_id, "loss")}) == 30
    (used,) = model.inputs.dataset_inputs
    assert (used.dataset.name, used.dataset.digest) == (
        "data.train",
        trained.dataset(split="train").subset.digest,
    )
    logged = {
        item.path
        for run in (data, model, scores)
        for item in client.list_artifacts(run.info.run_id)
    }
    assert logged >= {"samples.png", "rejected.json", "curves.png", "captions.png", "zero_shot"}


def test_webdataset_reads_the_export(trained, tmp_path):
    pipeline.export(trained.file, "data", tmp_path, shard_size=7)
    pipeline.export(trained.file, "data", tmp_path, shard_size=25)
    sizes = json.loads((tmp_path / "sizes.json").read_text())
    assert sizes == {"00000.tar": 25, "00001.tar": 25, "00002.tar": 10}
    assert sorted(path.name for path in tmp_path.glob("*.tar")) == list(sizes)
    shards = webdataset.WebDataset(f"{tmp_path}/{{00000..00002}}.tar", shardshuffle=False)
    rows = trained.rows()
    read = list(shards.decode("pil").to_tuple("__key__", "jpg", "txt", "json"))
    assert len({key for key, *_ in read}) == 60
    for key, image, text, fields in read:
        row = rows[fields["source"]]
        assert (key, image.size, text, fields["labels"]) == (
            row.key,
            (40, 32),
            row.text,
            row.labels,
        )


def test_an_export_says_what_the_index_says_and_can_be_imported(project):
    project.write("data/a.png", picture())
    for text in ("old", "new\nnewer"):
        project.write("data/a.txt", text)
        (before,) = project.build("ingest", "data").values()
    pipeline.export(project.file, "data", project.folder / "out")
    (after,) = project.build("ingest", "out").values()
    assert (after.captions, after.sha256) == (["new", "newer"], before.sha256)


def test_an_exported_model_scores_the_same(trained):
    names = pipeline.export(trained.file, "model", trained.folder / "exported")
    assert sorted(names) == ["config.json", "model.safetensors", "tokenizer.json"]
    scores = trained.run(overrides={"scores.model": "./exported"}).steps["scores"]
    assert (scores.status, scores.metrics) == ("ran", trained.first.steps["scores"].metrics)


def test_export_refuses_stale_steps_and_other_peoples_files(trained, tmp_path):
    with pytest.raises(SettingsError, match=r"not up to date \(seed"):
        trained.run() and pipeline.export(
            trained.file, "model", tmp_path, overrides={"model.seed": 9}
        )
    (tmp_path / "00000.tar").write_text("mine")
    with pytest.raises(SettingsError, match=r"already holds 00000\.tar"):
        pipeline.export(trained.file, "data.test", tmp_path)
    assert (tmp_path / "00000.tar").read_text() == "mine"


def test_a_failure_skips_what_needs_it_and_nothing_else(project):
    project.colours(each=1)
    project.write("broken/cat/1.png", "junk")
    project.define(
        bad={"stage": "labels", "source": "broken"},
        model={"stage": "pretrain", "method": "coca", "from_": "bad"},
        good={"stage": "labels", "source": "photos"},
    )
    assert statuses(project.run(expect_ok=False)) == {
        "bad": "failed",
        "model": "skipped",
        "good": "ran",
    }
    recorded = {run.info.run_name: run.info.status for run in project.runs()}
    assert recorded == {project.folder.parent.name: "FAILED", "bad": "FAILED", "good": "FINISHED"}


def test_a_moved_project_keeps_its_runs_and_pictures(standalone, shared_services):
    standalone.colours(each=1)
    standalone.define(data={"stage": "labels", "source": "photos"})
    run_id = standalone.run().steps["data"].run_id
    old, standalone.folder = standalone.folder, standalone.folder.with_name("moved")
    standalone.file = shutil.move(old, standalone.folder) / "pipeline.yaml"
    assert standalone.mlflow().client.list_artifacts(run_id)[0].path == "samples.png"
    assert not old.exists()


def test_a_tracking_server_that_is_down_is_reported_before_any_work(project, site):
    project.colours(each=1)
    project.define(
        {"tracking": site.url("").replace("//", "//me:hunter2@")},
        data={"stage": "labels", "source": "photos"},
    )
    with pytest.raises(Exception, match="Cannot use MLflow") as raised:
        project.run()
    assert "hunter2" not in str(raised.value)
    assert not list(project.root.glob("images/*"))


def test_a_class_added_to_another_split_changes_the_scores(trained, project):
    pipeline.export(trained.file, "model", project.folder / "model")
    project.colours(each=10)
    project.define(
        data={"stage": "labels", "source": "photos"},
        scores={"stage": "evaluate", "model": "./model", "from_": "data.train"},
    )
    project.run()
    name = next(
        f"grey/{n}.png"
        for n in count()
        if split_of(digest_of_text(f"grey/{n}.png"), DEFAULT_SPLITS) == "test"
    )
    project.write(f"photos/{name}", picture())
    assert statuses(project.run())["scores"] == "ran"


def test_scoring_on_what_was_trained_on_is_pointed_out(trained, capsys):
    pipeline.run(trained.file)
    assert "not held out" not in capsys.readouterr().err
    pipeline.run(trained.file, overrides={"scores.from": "data"})
    assert (
        "model trains on data.train, so its scores on data are not held out"
        in capsys.readouterr().err
    )


def test_records_catch_up_after_a_tracking_outage(project, monkeypatch):
    project.colours(each=1)
    project.define(data={"stage": "labels", "source": "photos"})
    client = type(project.mlflow().client)
    refusals, log_batch = iter(range(3)), client.log_batch

    def down_for_a_while(*arguments, **options):
        if next(refusals, None) is not None:
            raise ConnectionError
        return log_batch(*arguments, **options)

    monkeypatch.setattr(client, "log_batch", down_for_a_while)
    monkeypatch.setattr("pipeline.courier.RETRY_SECONDS", 0.1)
    run_id = project.run().steps["data"].run_id
    recorded = project.mlflow().client.get_run(run_id)
    assert (recorded.info.status, recorded.data.metrics["samples"]) == ("FINISHED", 3)
    assert recorded.data.params["stage"] == "labels"
