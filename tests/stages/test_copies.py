import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from stages.copies.fingerprint import FINGERPRINT, alike
from stages.copies.search import alike_groups, homes_of, joined
from tests.helpers import captions, encoded, reasons, scene
from tests.stages.test_curate import FINE, TINY_MODEL


def add(project, name, data):
    project.write(name, data)
    project.write(name.rpartition(".")[0] + ".txt", FINE)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_the_search_finds_what_comparing_every_pair_finds(seed, partitions):
    rng = np.random.default_rng(seed)
    prints = np.zeros(60, FINGERPRINT)
    flips = [
        sum(1 << int(bit) for bit in rng.choice(64, rng.integers(8), False)) for _ in range(30)
    ]
    originals = rng.integers(0, 2**64, 30, np.uint64)
    prints["coarse"] = np.append(originals, originals ^ np.array(flips, np.uint64))
    ties = []
    for home in range(partitions):
        rows = np.flatnonzero((homes_of(prints["coarse"], partitions) == home).any(0))
        labels = alike_groups(prints[rows], home, partitions)
        ties += [(row, rows[labels == label][0]) for row, label in zip(rows, labels, strict=True)]
    groups = joined(*np.array(ties).T, 60)
    assert (groups[:30] == groups[30:]).tolist() == alike(prints[:30], prints[30:]).tolist()
    assert len(set(groups[:30])) == 30


def test_the_best_copy_stays_whichever_input_has_it(project):
    project.captioned([FINE] * 20)
    add(project, "photos/same.jpg", scene(0))
    add(project, "more/large.png", scene(1, (640, 480), "PNG"))
    add(project, "more/small.webp", scene(2, (64, 48), "WEBP"))
    add(project, "more/rough.jpg", scene(3, quality=30))
    add(project, "more/squashed.jpg", scene(4, (96, 96)))
    steps = {name: {"stage": "ingest", "source": name} for name in ("photos", "more")}
    found = []
    for inputs in (["photos", "more"], ["more", "photos"]):
        project.define(**steps, data={"stage": "curate", "from": inputs, "dedup": "near"})
        found.append((project.run().steps["data"].digest, set(reasons(rows := project.rows()))))
    assert found[0] == found[1]
    assert found[0][1] - {"0.jpg", "same.jpg"} == {
        "1.jpg",
        "small.webp",
        "rough.jpg",
        "squashed.jpg",
    }
    assert rows["1.jpg"].copy_of == rows["large.png"].sha256
    assert len(reasons(project.curate(dedup="exact"))) == 1


def test_flat_near_blank_and_recoloured_images_do_not_collapse(project):
    pictures = [Image.new("RGB", (200, 200), (shade,) * 3) for shade in (0, 2, 128, 253, 255)]
    for word in ("on", "no", "ok", "a", "e"):
        pictures.append(Image.new("RGB", (300, 300), "white"))
        ImageDraw.Draw(pictures[-1]).text((140, 140), word, "black", font_size=16)
    pictures += [
        Image.linear_gradient("L").point(lambda x, top=top: x * top // 255) for top in (250, 255)
    ]
    grey = Image.open(io.BytesIO(scene(0))).convert("L")
    pictures += [ImageOps.colorize(grey, ink, "white") for ink in ("red", "blue")]
    for number, picture in enumerate(pictures):
        add(project, f"photos/{number}.png", encoded(picture, "PNG"))
    assert reasons(project.curate(dedup="near")) == {}


def test_evaluation_reports_the_overlap_that_decontaminating_removes(project):
    project.captioned([f"{FINE} {n}" for n in range(12)])
    project.captioned([FINE] * 4, "test", start=10, size=(100, 75))
    project.define(
        raw={"stage": "ingest", "source": "photos"},
        test={"stage": "ingest", "source": "test"},
        data={"stage": "curate", "from": "raw", "decontaminate": "test"},
        first=TINY_MODEL | {"from": "raw", "max_steps": 1},
        clean=TINY_MODEL | {"from": "data", "max_steps": 1},
        heir=TINY_MODEL | {"from": "data", "init": "first", "max_steps": 1},
        **{f"on_{m}": {"stage": "evaluate", "model": m, "from": "test"} for m in ("clean", "heir")},
    )
    steps = project.run().steps
    assert reasons(project.rows()) == {"10.jpg": "decontaminate", "11.jpg": "decontaminate"}
    assert [steps[f"on_{m}"].metrics["overlap/share"] for m in ("clean", "heir")] == [0, 0.5]


def test_splits_keep_copies_and_equal_cells_on_one_side(project):
    table = "image,caption,owner\n"
    for number in range(40):
        for name, size in ((f"{number}.jpg", (160, 120)), (f"{number}s.jpg", (80, 60))):
            project.write(f"photos/{name}", scene(number, size))
            table += f"{name},{FINE},{'' if 's' in name else number // 2}\n"
    project.write("photos/metadata.csv", table)
    rows = project.curate(
        raw={"keep_columns": "owner"}, splits={"a": 0.5, "b": 0.5}, split_by="owner"
    )
    assert {row.split for row in rows.values()} == {"a", "b"}
    for number in range(0, 40, 2):
        assert len({rows[f"{number + n}{s}.jpg"].split for n in (0, 1) for s in ("", "s")}) == 1


def test_a_frozen_test_set_outlasts_new_data_and_new_rules(project):
    project.captioned([FINE] * 20)
    settings = {"splits": {"train": 0.6, "test": 0.4}, "freeze_test": "v1"}
    before = project.curate(**settings)
    frozen = project.dataset(split="test")
    gone, copied, *_ = (row.source.removesuffix(".jpg") for row in frozen.rows())
    for ending in ("jpg", "txt"):
        (project.folder / f"photos/{gone}.{ending}").unlink()
    add(project, "photos/larger.jpg", scene(int(copied), (320, 240)))
    project.captioned([FINE] * 20, start=20)

    after = project.curate(**settings, rewrite={"dog": "cat"})
    assert project.dataset(split="test").subset.digest == frozen.subset.digest
    assert reasons(after) == {"larger.jpg": "freeze_test"}
    assert len(captions(after)) == 40
    assert all(after[source].split == row.split for source, row in before.items())
