import json
import os
import shutil

import pytest

import pipeline
from stages.ingest.captions import normalise
from stages.shards.index import Row, to_rows, to_table
from tests.helpers import captions, picture, reasons, statuses, tar_of


def test_a_table_of_paths_accounts_for_every_row(project):
    project.write("data/a.png", picture(1))
    project.write("data/sub/b.jpg", picture(2, format="JPEG"))
    project.write("data/cut.jpg", picture(3, format="JPEG")[:-150])
    project.write("data/page.png", "<html>")
    project.write("data/mute.png", picture(4))
    rows = ["a.png,one", r"sub\b.jpg,two", "./a.png,uno", "a.png,one", "gone.png,x", "cut.jpg,x"]
    project.write("data/t.csv", "\n".join(["image,caption", *rows, "page.png,x", "mute.png,"]))
    found = project.build("ingest", "data/t.csv")
    assert captions(found) == {"a.png": ["one", "uno"], "sub/b.jpg": ["two"]}
    assert reasons(found) == {
        "gone.png": "missing_file",
        "cut.jpg": "truncated",
        "page.png": "not_an_image",
        "mute.png": "no_caption",
    }


def test_a_folder_with_text_files(project):
    files = {"a.PNG": picture(1), "a.txt": "\ufeffone\r\nuno\r\n", "x/b.v2.png": picture(2)}
    files |= {"x/b.v2.txt": "two", "c.png": picture(3), "lost.txt": "?", "README.txt": "Hello"}
    for name, data in files.items():
        project.write(f"data/{name}", data)
    found = project.build("ingest", "data")
    assert captions(found) == {"a.PNG": ["one", "uno"], "x/b.v2.png": ["two"]}
    assert reasons(found) == {"c.png": "no_caption", "lost.txt": "missing_file"}


def test_coco_captions_find_their_images(project):
    project.write("coco/val2017/1.png", picture(1))
    document = {
        "images": [{"id": 7, "file_name": "1.png"}, {"id": 8, "file_name": "2.png"}],
        "annotations": [
            {"image_id": n, "caption": text} for n, text in [(7, "a"), (8, "b"), (7, "c")]
        ],
    }
    project.write("coco/annotations/captions_val2017.json", json.dumps(document))
    found = project.build("ingest", "coco/annotations/captions_val2017.json")
    assert (captions(found), reasons(found)) == ({"1.png": ["a", "c"]}, {"2.png": "missing_file"})


def test_existing_shards_lose_no_sample_silently(project):
    untidy = [("b.txt", "bee"), ("a.v1.png", picture(1)), ("b.png", picture(2)), ("a.txt", "ay")]
    untidy += [("b.png", picture(3)), ("b.txt", "second bee"), ("lost.txt", "?")]
    project.write("in/0.tar", tar_of(untidy))
    project.write(
        "in/1.tar.gz", tar_of([("c.png", picture(4)), ("c.json", '{"caption": "sea"}')], "w:gz")
    )
    cut = tar_of([("d.png", picture(5)), ("d.txt", "dee"), ("e.png", picture(6))])
    project.write("in/2.tar", cut[: cut.index(picture(6)) + 100])
    found = project.build("ingest", "in")
    assert captions(found) == {
        "0.tar/a.v1.png": ["ay"],
        "0.tar/b.png": ["bee"],
        "0.tar/b.png#2": ["second bee"],
        "1.tar.gz/c.png": ["sea"],
        "2.tar/d.png": ["dee"],
    }
    assert reasons(found) == {"0.tar/lost": "missing_file", "2.tar": "truncated_tar"}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("  two\n\tlines\xa0here ", "two lines here"),
        ("cafe\u0301 &amp;amp; bar &#39;x&#39;", "café & bar 'x'"),
        ("rock&regret &nothing; a<b", "rock&regret &nothing; a<b"),
        ("zero\u200bwidth\x1b", "zerowidth"),
    ],
)
def test_captions_are_normalised(written, expected):
    assert normalise(written) == expected


def write_captioned(project, numbers):
    for number in numbers:
        project.write(f"data/{number}.png", picture(number))
        project.write(f"data/{number}.txt", f"picture {number}")
    project.define(data={"stage": "ingest", "source": "data", "shard_size": 10})


def test_only_new_and_changed_images_are_processed(project):
    write_captioned(project, range(40))
    assert project.run().steps["data"].metrics["shards_built"] == 4
    write_captioned(project, [40])
    project.write("data/0.png", picture(99))
    project.write("data/1.txt", "a new caption")
    (project.folder / "data/2.png").unlink()
    (project.folder / "data/2.txt").unlink()
    grown = project.run().steps["data"]
    work = [
        grown.metrics[name] for name in ("samples", "processed", "shards_built", "shards_reused")
    ]
    assert work == [40, 2, 1, 4]
    assert project.rows()["1.png"].text == "a new caption"
    afresh = project.run(overrides={"root": "other", "data.shard_size": 7}).steps["data"]
    assert (afresh.metrics["processed"], afresh.digest) == (40, grown.digest)


def test_only_content_counts(project):
    write_captioned(project, range(3))
    project.run()
    os.utime(project.folder / "data/0.png", (1, 1))
    moved = shutil.copytree(project.folder, project.folder.with_name("moved"))
    assert (
        statuses(project.run())
        == statuses(pipeline.run(moved / "pipeline.yaml"))
        == {"data": "cached"}
    )

    project.write("data/0.txt", "PICTURE 0")
    project.run()
    before = os.stat(project.folder / "data/0.txt")
    os.utime(project.write("data/0.txt", "Picture 0"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert statuses(project.run()) == {"data": "ran"}


def test_a_damaged_shard_alone_is_rebuilt(project):
    write_captioned(project, range(30))
    digest = project.run().steps["data"].digest
    os.truncate(next(project.root.glob("images/*/*.tar")), 100)
    assert pipeline.plan(project.file)["data"].reason == "stored files are missing or damaged"
    mended = project.run().steps["data"]
    assert (mended.metrics["processed"], mended.digest) == (10, digest)
    assert statuses(project.run()) == {"data": "cached"}


def test_past_the_budget_a_step_fails_and_names_the_reasons(project):
    write_captioned(project, range(4))
    for number in range(3):
        project.write(f"data/{number}.png", "junk")
    error = project.run(expect_ok=False).steps["data"].error
    assert "3 of 4 inputs were rejected" in error
    assert "3 not_an_image" in error
    assert project.run(overrides={"data.max_rejected": 0.8}).steps["data"].metrics["processed"] == 0


def test_splits_are_stable_and_keep_groups_together(project):
    def splits(count):
        lines = [f"{n}.png,text,p{n // 3}" for n in range(count)]
        project.write("t.csv", "\n".join(["image,caption,product", *lines]))
        rows = project.build("ingest", "t.csv", splits={"a": 0.5, "b": 0.5}, split_by="product")
        return [rows[f"{n}.png"].split for n in range(count)]

    for number in range(60):
        project.write(f"{number}.png", picture(number))
    few, many = splits(30), splits(60)
    assert many[:30] == few
    assert many[::3] == many[1::3] == many[2::3]
    assert 0 < len(project.dataset(split="a")) == many.count("a") < 60


@pytest.mark.parametrize("table", ["metadata.csv", "data.csv"])
def test_a_table_among_the_images_describes_them(project, table):
    project.write("data/train/a.png", picture(1))
    project.write("data/train/b.png", picture(2))
    project.write(f"data/train/{table}", "file_name,text\na.png,one\n")
    found = project.build("ingest", "data")
    assert (captions(found), reasons(found)) == (
        {"train/a.png": ["one"]},
        {"train/b.png": "no_caption"},
    )


def test_a_split_column_is_obeyed_and_rows_of_one_image_keep_all_their_cells(project):
    project.write("a.png", picture())
    project.write("t.csv", "image,caption,tag,split\na.png,one,cat,Test\na.png,two,outdoor,Test\n")
    (row,) = project.build("ingest", "t.csv", keep_columns="tag", split_column="split").values()
    assert (row.split, json.loads(row.columns)["tag"]) == ("test", ["cat", "outdoor"])


def test_a_field_that_no_sample_has_is_an_error(project):
    write_captioned(project, range(2))
    error = project.run(expect_ok=False, overrides={"data.split_by": "patinet"}).steps["data"].error
    assert "No sample has a value for patinet" in error


def test_an_index_from_before_a_column_was_added_still_opens():
    rows = [Row("key", "a.png", "a cat", width=9)]
    assert [row[:3] for row in to_rows(to_table(rows).drop_columns(["page"]))] == [rows[0][:3]]
