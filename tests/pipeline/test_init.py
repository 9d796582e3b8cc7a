import pytest
import yaml
from PIL import Image

import pipeline
from tests.helpers import encoded, scene, tar_of
from tests.stages.test_curate import FINE


def steps_of(project, *paths):
    text = pipeline.init(*(project.folder / path for path in paths), file=project.file)
    assert all(step.action == "run" for step in pipeline.plan(project.file).values())
    return yaml.safe_load(text)["steps"]


def stages(steps):
    return [step["stage"] for step in steps.values()]


def test_class_folders_become_a_pipeline_that_runs_unedited(project):
    project.colours("my photos #1", each=12)
    steps = steps_of(project, "my photos #1")
    assert "image_tower" not in steps["model"]
    result = project.run(overrides={"tracking": project.tracking, "model.max_steps": 30})
    assert result.steps["scores"].metrics["zero_shot/top1"] == 1
    assert result.steps["scores"].metrics["overlap/samples"] == 0
    with pytest.raises(pipeline.SettingsError, match="exists"):
        steps_of(project, "my photos #1")


def test_a_few_captioned_photos_get_a_pretrained_tower(project):
    project.captioned([FINE] * 3)
    steps = steps_of(project, "photos")
    assert stages(steps) == ["ingest", "curate", "pretrain", "evaluate"]
    assert steps["model"]["image_tower"].startswith("hf:")
    assert (steps["scores"]["from"], steps["scores"]["tasks"]) == ("clean.test", "retrieval")


def test_the_users_own_splits_are_kept(project):
    project.colours("set/Train", each=1), project.colours("set/test", each=1)
    steps = steps_of(project, "set")
    assert (steps["clean"]["from"], steps["clean"]["decontaminate"]) == ("train", "test")
    assert steps["scores"]["from"] == "test"


def test_alt_text_and_labels_are_mixed_and_scored_on_the_labels(project):
    project.write("urls.csv", "URL;TEXT\nhttp://127.0.0.1/a.jpg;a dog\n")
    project.write("tags.csv", "image,label\na.jpg,dog\n"), project.write("a.jpg", scene(0))
    steps = steps_of(project, "urls.csv", "tags.csv")
    assert steps["model"]["from"] == ["clean.train", "clean_rest"]
    assert (steps["clean"]["from"], steps["scores"]["tasks"]) == ("tags", "zero_shot")
    assert steps["clean_rest"]["drop_boilerplate"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.pdf": "%PDF"}, ["ocr"]),
        ({"a.png": encoded(Image.new("L", (800, 1100), 255), "PNG")}, ["ocr"]),
        (
            {f"{n % 2}/{n}.pdf": "%PDF" for n in range(20)},
            ["ocr", "curate", "pretrain", "evaluate"],
        ),
        ({"a.jpg": scene(0)}, ["ingest", "curate"]),
        ({"a.html": "<img>"}, ["crawl", "ingest", "curate", "pretrain", "evaluate"]),
        (
            {"0.tar": tar_of([("a.jpg", scene(0)), ("a.txt", FINE)])},
            ["ingest", "curate", "pretrain", "evaluate"],
        ),
        (
            {"0.tar": tar_of([("a.jpg", scene(0)), ("a.cls", "1")])},
            ["labels", "curate", "pretrain", "evaluate"],
        ),
    ],
)
def test_each_kind_of_data_gets_the_steps_that_serve(project, files, expected):
    for name, data in files.items():
        project.write(f"data/{name}", data)
    assert stages(steps_of(project, "data")) == expected


def test_a_folder_of_nothing_usable_is_refused_and_no_file_is_written(project):
    project.write("data/song.mp3", "la")
    with pytest.raises(pipeline.SettingsError, match=r"song\.mp3"):
        steps_of(project, "data")
    assert not project.file.exists()
