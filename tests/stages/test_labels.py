import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.listing import list_files
from stages.errors import SettingsError
from stages.labels.labeller import Labeller
from stages.labels.name_files import read_names
from stages.labels.names import class_name
from stages.labels.prompts import DEFAULT_PROMPTS, caption, fill
from tests.helpers import classes, picture, reasons, tar_of


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("Golden_Retriever", "golden retriever"),
        ("GoldenRetriever", "golden retriever"),
        ("002.golden-retriever", "golden retriever"),
        ("n02099601-golden_retriever", "golden retriever"),
        (" GOLDEN  RETRIEVER ", "golden retriever"),
        ("tench, Tinca tinca", "tench"),
        ("Shoes>Running", "shoes > running"),
        ("Food, Beverages & Tobacco > Tea", "food, beverages & tobacco > tea"),
        ("T-Shirt", "t-shirt"),
        ("iPhone", "iphone"),
        ("BMWCoupe", "bmw coupe"),
        ("747-400", "747-400"),
        ("3D printer", "3d printer"),
        ("2.5 inch disk", "2.5 inch disk"),
        ("E\u0301clair", "éclair"),
    ],
)
def test_names_are_normalised(label, expected):
    assert class_name(label, {}) == expected


@pytest.mark.parametrize(
    "phrase",
    ["an apple", "a cat", "an hour glass", "a horse", "a unicorn", "an umbrella", "a ukulele",
     "a ewe", "an x-ray", "a t-shirt", "a one", "an 8", "a bus", "a glass", "shoes", "an suv"],
)  # fmt: skip
def test_the_article_suits_the_name(phrase):
    name = phrase.split(" ", 1)[-1]
    assert (
        fill("a photo of a {}.", [name])
        == fill("a photo of an {}.", [name])
        == f"a photo of {phrase}."
    )


def test_captions_shuffle_the_names_and_sample_the_prompt():
    seen = {caption(str(key), ["cat", "pet > dog"], ["the {}", "my {}"]) for key in range(200)}
    assert len(seen) == 2 * 6
    assert "my dog, cat, pet" in seen


@given(st.text(min_size=1))
def test_any_label_that_has_a_name_appears_in_its_caption(label):
    if name := class_name(label, {}):
        assert all(level in caption("key", [name], DEFAULT_PROMPTS) for level in name.split(" > "))


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.txt", "n01440764 tench, Tinca tinca\r\nn01443537 sea lion\r\n", "n01440764"),
        ("a.txt", "\ufefftench\n\nsea lion\n", "0"),
        ("a.txt", "1: tench\n2: sea lion", "1"),
        ("a.csv", "Classes\nName;ID\ntench;5\nsea lion;6\n", "5"),
        ("a.csv", "n01440764,tench, Tinca tinca\nn01443537,sea lion\n", "n01440764"),
        ("a.txt", "name\ntench\nsea lion", "0"),
        ("a.txt", "tench 4\nsea lion 5", "4"),
        ("a.csv", "id,category,count\n1,tench,120\n2,sea lion,80\n", "1"),
        ("a.csv", "class,label\n0,tench\n1,sea lion\n", "0"),
        ("data.yaml", "path: ../pets\nnames:\n  0: tench\n  1: sea lion\n", "0"),
        ("a.json", '["tench", "sea lion"]', "0"),
        ("a.json", '{"fish": "Tench", "seal": "SeaLion"}', "fish"),
        ("a.json", '{"tench": 3, "sea lion": 4}', "3"),
        ("a.json", '{"0": ["n01440764", "tench"], "1": ["n01443537", "sea_lion"]}', "n01440764"),
    ],
)
def test_files_that_map_ids_to_names(tmp_path, name, content, first):
    (tmp_path / name).write_bytes(content.encode())
    names = read_names(list_files(str(tmp_path / name))[0])
    assert class_name(first, names) == "tench"
    assert {class_name(key, names) for key in names} == {"tench", "sea lion"}


def test_class_folders_keep_raw_labels_and_mix_in_the_shards(project):
    project.colours(each=20)
    project.write("photos/Shoes/TrailRunning/1.png", picture())
    project.write("photos/stray.png", picture())
    project.write("photos/red/notes.pdf", "%PDF")
    rows = project.build("labels", "photos", shard_size=15)
    shoe = rows["Shoes/TrailRunning/1.png"]
    assert (shoe.labels, shoe.classes) == (["Shoes > TrailRunning"], ["shoes > trail running"])
    assert "shoes" in shoe.text
    assert reasons(rows) == {"stray.png": "no_label", "red/notes.pdf": "not_an_image"}
    first_tar = next(row.tar for row in rows.values() if row.tar)
    assert len({row.classes[0] for row in rows.values() if row.tar == first_tar}) >= 3


def test_split_folders_are_not_taken_for_classes(project):
    project.colours("photos/train", each=1)
    project.colours("photos/test", each=1)
    with pytest.raises(SettingsError, match="test, train are splits, not classes"):
        project.build("labels", "photos")


def test_a_tar_for_each_class(project):
    project.write("in/n01.tar", tar_of([("a.png", picture(1))]))
    project.write("in/n02.tar", tar_of([("./a.png", picture(2))]))
    project.write("names.txt", "n01 tench, Tinca tinca\nn02 Goldfish\n")
    rows = project.build("labels", "in", names="names.txt")
    assert classes(rows) == {"n01.tar/a.png": ["tench"], "n02.tar/a.png": ["goldfish"]}


def test_cls_members(project):
    members = [
        (f"{n}.{end}", data)
        for n in (0, 1, 9)
        for end, data in (("png", picture(n)), ("cls", str(n)))
    ]
    members += [("float.png", picture(3)), ("float.cls", "1.0"), ("bare.png", picture(4))]
    project.write("0.tar", tar_of(members))
    project.write("names.txt", "cat\ndog\n")
    rows = project.build("labels", "0.tar", names="names.txt")
    assert classes(rows) == {
        "0.tar/0.png": ["cat"],
        "0.tar/1.png": ["dog"],
        "0.tar/float.png": ["dog"],
    }
    assert reasons(rows) == {"0.tar/9.png": "unnamed_label", "0.tar/bare.png": "no_label"}


def test_coco_instances(project):
    project.write("images/1.png", picture())
    document = {
        "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "hot dog"}],
        "images": [{"id": 7, "file_name": "1.png"}],
        "annotations": [{"image_id": 7, "category_id": n} for n in (1, 2, 1)],
    }
    project.write("instances.json", json.dumps(document))
    assert classes(project.build("labels", "instances.json")) == {"1.png": ["hot dog", "person"]}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["cat;dog", "cat|owl", "\"['emu', 'a;b']\""],
            [["cat", "dog"], ["cat", "owl"], ["a;b", "emu"]],
        ),
        (['"cat, dog"', "cat", '"dog,owl"'], [["cat", "dog"], ["cat"], ["dog", "owl"]]),
        (['"tench, Tinca tinca"', "cat", '"puma, cougar"'], [["tench"], ["cat"], ["puma"]]),
    ],
)
def test_a_table_with_many_labels_in_a_cell(project, cells, expected):
    for number in range(3):
        project.write(f"{number}.png", picture(number))
    project.write(
        "t.csv", "file,Labels\n" + "".join(f"{n}.png,{cell}\n" for n, cell in enumerate(cells))
    )
    assert classes(project.build("labels", "t.csv")) == {
        f"{n}.png": x for n, x in enumerate(expected)
    }


def test_a_column_of_an_earlier_step_reuses_its_pixels_and_splits(project):
    for number in range(20):
        project.write(f"{number}.png", picture(number))
    project.write(
        "t.csv",
        "image,caption,kind\n" + "".join(f"{n}.png,hi,Shoes > K{n % 2}\n" for n in range(20)),
    )
    project.define(
        web={"stage": "ingest", "source": "t.csv", "keep_columns": "kind"},
        data={"stage": "labels", "from_": "web", "label_column": "kind"},
    )
    assert project.run().steps["data"].metrics["shards_built"] == 0
    before, after = project.rows("web"), project.rows()
    assert all(
        (row.outcome, row.split) == (before[n].outcome, before[n].split) for n, row in after.items()
    )
    assert (after["3.png"].classes, after["3.png"].captions) == (["shoes > k1"], [])
    with pytest.raises(SettingsError, match="web does not keep colour; add it to its keep_columns"):
        project.run(overrides={"data.label_column": "colour"})


def test_a_column_for_each_class(project):
    project.write("1.png", picture())
    project.write("t.csv", "image,cat,dog,owl\n1.png,1,0,1\n")
    assert classes(project.build("labels", "t.csv", label_column=["cat", "dog", "owl"])) == {
        "1.png": ["cat", "owl"]
    }


def test_shortening_never_merges_classes():
    cells = ["Shirts, Men", "Shirts, Women", "tench, Tinca tinca", "Big_Cat", "big cat"]
    found = Labeller(cells, "", {}, DEFAULT_PROMPTS).classes
    assert [found[cell] for cell in cells] == [
        "shirts, men",
        "shirts, women",
        "tench",
        "big cat",
        "big cat",
    ]
