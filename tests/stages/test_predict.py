import base64
import csv
import io
import json
import os
import socket
import sys
import urllib.request
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest
from PIL import Image

import pipeline
from pipeline.quiet import MLFLOW_ENVIRONMENT
from tests.helpers import COLOURS, Project, picture, wait_until

NAMES = [f"photos/{name}/{number}.png" for name in COLOURS for number in range(4)]
LABELS = list(COLOURS)
STORED = {"image_size": 48, "resize_mode": "border"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, shared_services):
    project = Project(tmp_path_factory.mktemp("predict") / "project", shared_services)
    for number, name in enumerate(NAMES):
        project.write(name, picture(number, COLOURS[name.split("/")[1]], (300, 120)))
    rows = "".join(f"{name},{name.split('/')[1]},=SKU{n}\n" for n, name in enumerate(NAMES))
    project.write("list.csv", f"image,label,sku\n{rows}broken.png,red,-1\n")
    project.write("broken.png", "junk")
    asking = {"stage": "predict", "model": "model", "from": "data"}
    project.define(
        data={"stage": "labels", "source": "list.csv", "keep_columns": "sku"} | STORED,
        model={
            "stage": "pretrain",
            "method": "coca",
            "from": "data",
            "max_steps": 60,
            "batch_size": 12,
        },
        scores={"stage": "evaluate", "model": "model", "from": "data"},
        captioned=asking | {"format": "csv"},
        classified=asking | {"labels": LABELS},
        embedded=asking | {"task": "embed"},
    )
    project.result = project.run()
    pipeline.export(project.file, "model", project.folder / "exported")
    project.paths = [str(project.folder / name) for name in NAMES]
    project.model = pipeline.load_model(project.folder / "exported")
    return project


def stage_table(project, step):
    pipeline.export(project.file, step, out := project.folder / step)
    rows = {row["source"]: row for row in pq.read_table(out).to_pylist()}
    return [rows[name] for name in NAMES]


def test_the_call_the_stage_and_the_evaluation_agree(trained, tmp_path):
    captions = [answer.caption for answer in trained.model.predict(trained.paths)]
    assert all(name.split("/")[1] in text for name, text in zip(NAMES, captions, strict=True))
    assert [trained.rows("captioned")[name].text for name in NAMES] == captions
    logged = trained.mlflow().client.download_artifacts(
        trained.result.steps["scores"].run_id, "captions.json", tmp_path
    )
    with open(logged) as file:
        assert {row["source"]: row["caption"] for row in json.load(file)} == dict(
            zip(NAMES, captions, strict=True)
        )

    answers, rows = (
        trained.model.predict(trained.paths, labels=LABELS),
        stage_table(trained, "classified"),
    )
    assert [answer.label for answer in answers] == [row["label"] for row in rows]
    assert [answer.score for answer in answers] == pytest.approx(
        [row["score"] for row in rows], abs=1e-5
    )
    right = np.mean([answer.label in answer.source for answer in answers])
    assert right == trained.result.steps["scores"].metrics["zero_shot/top1"]
    vectors = [answer.embedding for answer in trained.model.predict(trained.paths, task="embed")]
    np.testing.assert_allclose(
        vectors, [row["embedding"] for row in stage_table(trained, "embedded")], atol=1e-5
    )


def test_paths_bytes_and_pil_images_are_one_and_a_bad_one_has_its_own_row(trained):
    path = trained.paths[0]
    with open(path, "rb") as file:
        inputs = [
            path,
            file.read(),
            b"junk",
            Image.open(path),
            "absent.jpg",
            Image.open(path).convert("RGBA"),
        ]
    answers = trained.model.predict(inputs, task="embed")
    assert [(a.error or "").partition(":")[0] for a in answers] == [
        "",
        "",
        "not_an_image",
        "",
        "missing_file",
        "",
    ]
    vectors = [answer.embedding for answer in answers if not answer.error]
    np.testing.assert_allclose(vectors[1:], [vectors[0]] * 3, atol=1e-6)


def test_the_table_has_every_input_with_its_id_and_no_formula(trained):
    pipeline.export(trained.file, "captioned", trained.folder / "csv")
    rows = list(
        csv.DictReader(io.StringIO((trained.folder / "csv/predictions.csv").read_text("utf-8-sig")))
    )
    assert list(rows[0]) == ["sku", "key", "source", "caption", "error"]
    assert {row["sku"] for row in rows} == {f"'=SKU{n}" for n in range(12)} | {"'-1"}
    assert [(row["source"], row["error"]) for row in rows if row["error"]] == [
        ("broken.png", "not_an_image")
    ]


def test_the_command_searches_a_folder_and_starts_no_ray(trained):
    environment = {"PYTHONPROFILEIMPORTTIME": "1"}
    arguments = ("predict", "./exported", "photos", "--search", "a photo of a blue.", "--top", "4")
    output, imports = trained.start(
        *arguments, "--output", "found.csv", "--json", environment=environment
    ).communicate()
    assert {answer["source"] for answer in json.loads(output)["answers"]} == set(NAMES[8:])
    assert (trained.folder / "found.csv").read_text("utf-8-sig").startswith("source,score,error")
    assert "| ray" not in imports.replace("|  ", "| ").replace("  ", "")
    assert " green " in trained.command(
        "predict", "model", NAMES[4], "--file", "pipeline.yaml", "--labels", "red, green"
    )


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"labels": ["red"]}, "two or more"),
        ({"task": "search"}, "needs query"),
        ({"task": "read"}, "it can caption"),
    ],
)
def test_a_wrong_question_is_refused(trained, question, message):
    with pytest.raises(pipeline.SettingsError, match=message):
        trained.model.predict(trained.paths, **question)


def test_a_registered_model_has_a_card_loads_elsewhere_and_is_served(
    trained, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", trained.tracking)
    client, run_id = trained.mlflow().client, trained.result.steps["model"].run_id
    (logged,) = trained.mlflow().models_of(client.get_run(run_id))
    client.create_registered_model("hues")
    client.create_model_version("hues", logged.model_uri)
    client.set_registered_model_alias("hues", "best", "1")
    assert pipeline.lineage(trained.file, NAMES[0]).models[0].versions == ["models:/hues/1"]
    (label,) = pipeline.predict(
        "models:/hues@best", trained.paths[0], file=trained.file, labels=LABELS
    )
    assert label.label == "red"
    (card,) = (trained.root / "models").rglob("README.md")
    assert all(
        text in card.read_text()
        for text in ("| zero_shot/top1 |", "| model.max_steps | 60 |", "list.csv")
    )
    assert not [path for path in card.parent.rglob("*") if path.suffix in (".pkl", ".pt")]

    import mlflow  # Only after the product has turned its usage reports off.

    loaded = mlflow.pyfunc.load_model(f"runs:/{run_id}/model")
    frame = pd.DataFrame({"image": [(trained.folder / NAMES[0]).read_bytes()]})
    assert loaded.predict(frame, {"labels": LABELS})["label"].tolist() == ["red"]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | MLFLOW_ENVIRONMENT
    environment |= {"MLFLOW_ALLOW_PICKLE_DESERIALIZATION": "false"}
    environment["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    command = f"mlflow models serve -m models:/hues@best --env-manager local -h 127.0.0.1 -p {port}"
    server = psutil.Popen(command.split(), env=environment, cwd=tmp_path)

    def ask(rows, **params):
        assert server.poll() is None
        body = json.dumps({"dataframe_records": rows, "params": params}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        with (
            suppress(ConnectionError, urllib.error.URLError),
            urllib.request.urlopen(request) as reply,
        ):
            return json.load(reply)["predictions"]

    try:
        files = [(trained.folder / name).read_bytes() for name in (*NAMES, "broken.png")]
        rows = [{"image": base64.b64encode(data).decode()} for data in files]
        served = wait_until(lambda: ask(rows), seconds=60)
        assert [row["caption"] for row in served] == [
            a.caption for a in trained.model.predict(files)
        ]
        assert served[-1]["error"] == "not_an_image"
        odd = ask([rows[0], {"image": None}, {"image": "é"}])
        assert [bool(row["error"]) for row in odd] == [False, True, True]
        scores = [row["score"] for row in ask(rows[:-1], labels=LABELS)]
        assert scores == pytest.approx(
            [row["score"] for row in stage_table(trained, "classified")], abs=1e-5
        )
        assert ask([{"text": "red"}])[0]["embedding"] == pytest.approx(
            trained.model.embed_texts(["red"])[0], abs=1e-5
        )
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()


def test_only_new_samples_are_computed_and_captions_feed_training(project, trained):
    project.colours(each=3)
    project.define(
        raw={"stage": "ingest", "source": "photos"} | STORED,
        data={"stage": "predict", "model": str(trained.folder / "exported"), "from": "raw"},
        clean={"stage": "curate", "from": "data", "blocked_words": "green"},
        model={
            "stage": "pretrain",
            "method": "coca",
            "from": "clean",
            "max_steps": 1,
            "loss_weights": {"caption": 0},
        },
    )
    first = project.run()
    assert first.steps["data"].metrics["processed"] == 9
    assert first.steps["clean"].metrics["rejected/blocked_words"] == 3
    with pytest.raises(pipeline.SettingsError, match="not trained to caption"):
        pipeline.predict("model", trained.paths, file=project.file, task="caption")
    project.colours(each=1, start=3)
    assert project.run(until="data").steps["data"].metrics["processed"] == 3

    pipeline.forget(project.file, "red/0.png", yes=True)
    assert not list(project.root.rglob("predictions-*"))
    again = project.run(until="data").steps["data"].metrics
    assert (again["processed"], again["samples"]) == (0, 11)


def test_odd_inputs_ids_and_models_get_plain_answers(project, trained):
    closed = Image.open(trained.paths[0])
    closed.close()
    inputs = [None, closed, Image.new("RGBX", (9, 9)), io.BytesIO(picture())]
    answers = trained.model.predict(inputs, labels=np.array(LABELS))
    assert [bool(answer.error) for answer in answers] == [True, True, False, False]
    assert len(trained.model.predict(bytearray(picture()))) == 1

    project.write("a.png", picture())
    rows = [{"image": "a.png", "id": 1, "n": 5}, {"image": "b.png", "id": "N/A", "n": 6}]
    project.write("list.json", json.dumps([row | {"caption": "x"} for row in rows]))
    project.define(
        raw={"stage": "ingest", "source": "list.json", "keep_columns": ["id", "n"]},
        data={"stage": "predict", "model": str(trained.folder / "exported"), "from": "raw"},
    )
    project.run()
    table = pq.read_table(next(project.root.rglob("predictions-*")), columns=["id", "n"])
    assert table.sort_by("n").to_pydict() == {"id": ["1", "N/A"], "n": [5, 6]}
    failed = project.run(expect_ok=False, overrides={"data.model": f"hf:{project.folder}"})
    assert failed.steps["data"].error.startswith("Cannot load hf:")
