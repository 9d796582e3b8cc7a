from collections import Counter

import pyarrow as pa
import pytest
import webdataset

import pipeline
from stages.corpus import corpus
from stages.curate import words
from stages.curate.conditions import Condition
from stages.curate.rewriting import MASKS
from stages.shards import writer
from tests.helpers import captions, reasons, scene, statuses

FINE = "a brown dog runs along the beach"
TINY_MODEL = {"stage": "pretrain", "method": "coca", "image_size": 32, "batch_size": 8}


def test_each_rule_rejects_under_its_own_name(project):
    cases = {
        "min_words": "dog running",
        "max_words": "a dog " * 9,
        "min_characters": "a b c",
        "max_characters": "a dog on " + "sand" * 20,
        "drop_file_names": "IMG_2041.JPG",
        "drop_boilerplate": "Click here to enlarge",
        "blocked_words": "a dog in the CASINO, asleep",
        "language": "ein brauner Hund läuft am Strand entlang",
    }
    project.captioned(
        [*cases.values(), FINE, "the casinos of the old town", "a dog at the Red  Light"]
    )
    project.write("photos/small.jpg", scene(90, (40, 60)))
    project.write("photos/narrow.jpg", scene(91, (400, 100)))
    project.write("photos/small.txt", FINE), project.write("photos/narrow.txt", FINE)
    project.write("blocked.txt", "\ufeff# Ours\r\nred light\r\n\r\n")
    rows = project.curate(
        min_words=3,
        max_words=12,
        min_characters=6,
        max_characters=60,
        drop_file_names=True,
        drop_boilerplate=True,
        language="EN",
        blocked_words="casino",
        blocked_words_file="blocked.txt",
        min_image_size=100,
        max_aspect_ratio=3,
    )
    assert reasons(rows) == {f"{n}.jpg": rule for n, rule in enumerate(cases)} | {
        "10.jpg": "blocked_words",
        "small.jpg": "min_image_size",
        "narrow.jpg": "max_aspect_ratio",
    }


def test_a_sample_goes_only_with_its_last_caption_and_labels_are_exempt(project):
    project.captioned([f"dog\n{FINE}\nrunning", "dog\ncat"])
    project.colours("tagged", each=4)
    project.define(
        raw={"stage": "ingest", "source": "photos"},
        tagged={"stage": "labels", "source": "tagged", "prompts": ["{}"]},
        data={
            "stage": "curate",
            "from": ["raw", "tagged"],
            "min_words": 3,
            "max_caption_repeats": 1,
        },
    )
    assert project.run().steps["data"].metrics["captions_edited"] == 1
    rows = project.rows()
    assert (rows["0.jpg"].text, rows["0.jpg"].captions) == (FINE, [FINE])
    assert reasons(rows) == {"1.jpg": "min_words"}
    assert (rows["red/0.png"].text, rows["red/0.png"].captions) == ("red", [])


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("datacomp", {}),
        (
            "align",
            {"0.jpg": "max_words", "edge.jpg": "min_image_size", "third.jpg": "max_aspect_ratio"},
        ),
        ("coyo", {"copy.jpg": "dedup"}),
    ],
)
def test_presets_have_the_published_boundaries(project, preset, expected):
    project.captioned([" ".join([FINE] * 3), *[FINE] * 11], size=(240, 201))
    project.captioned([f"{FINE} again"] * 10, start=20, size=(240, 201))
    for name, seed, size in [
        ("edge", 50, (200, 600)),
        ("third", 51, (201, 603)),
        ("copy", 51, (200, 600)),
    ]:
        project.write(f"photos/{name}.jpg", scene(seed, size))
        project.write(f"photos/{name}.txt", "the sun sets over the hills")
    expected = expected | ({"copy.jpg": "min_image_size"} if preset == "align" else {})
    repeated = {f"{n}.jpg": "max_caption_repeats" for n in range(1, 12) if preset != "datacomp"}
    assert (
        reasons(project.curate(preset=preset, raw={"encode_quality": 100})) == expected | repeated
    )


def test_a_caption_with_a_rare_word_or_pair_is_dropped(project):
    project.captioned(["a dog"] * 3 + ["a cat"] * 2 + ["a zebu", "dog a"])
    assert reasons(project.curate(vocabulary=5)) == {"5.jpg": "vocabulary", "6.jpg": "vocabulary"}
    assert reasons(project.curate(vocabulary=8)) == {}


def test_a_rule_that_drops_everything_fails_and_names_itself(project):
    project.captioned(["dog"] * 5 + [FINE])
    project.define(
        raw={"stage": "ingest", "source": "photos"},
        data={"stage": "curate", "from": "raw", "min_words": 2, "language": "fr"},
    )
    assert (
        project.run(expect_ok=False).steps["data"].error.startswith("language (['fr']) dropped all")
    )


def test_changing_a_rule_needs_no_image(project):
    project.captioned([FINE, "a dog", FINE + " today"])
    project.curate(min_words=3, dedup="near")
    for tar in project.root.glob("images/*/*.tar"):
        tar.write_bytes(bytes(tar.stat().st_size))
    assert reasons(
        project.curate(min_words=8, dedup="near", splits={"a": 0.5, "b": 0.5})
    ).keys() == {
        "0.jpg",
        "1.jpg",
    }
    assert project.result.steps["data"].metrics["shards_built"] == 0


def test_rewriting_and_masks_leave_no_trace_in_an_export(project):
    project.captioned(
        ["Stock Photo: a dog, by ann&#64;example.org +44 20 7946 0958", "stock photo:", FINE]
    )
    project.write("own.py", "def shout(caption):\n    return caption.replace('dog', 'DOG')\n")
    rewrite = {"(?i)^stock photo:": "", r"\b(brown) (\w+)": r"\2 (\1)"}
    rows = project.curate(rewrite=rewrite, rewrite_with="own:shout", mask=["email", "phone"])
    assert reasons(rows) == {"1.jpg": "rewrite"}
    assert captions(rows) == {
        "0.jpg": ["a DOG, by <EMAIL> <PHONE>"],
        "2.jpg": ["a DOG (brown) runs along the beach"],
    }
    pipeline.export(project.file, "data", project.folder / "out")
    assert b"example.org" not in (project.folder / "out/00000.tar").read_bytes()


def masked(text):
    texts = pa.array([text])
    for pattern, replacement in (*MASKS["email"], *MASKS["phone"]):
        texts = pa.compute.replace_substring_regex(texts, pattern, replacement)
    return texts[0].as_py()


@pytest.mark.parametrize(
    "contact",
    [
        *("j.o+x@mail.example.co.uk", "zoë [at] example [dot] org", "+1 (555) 010-0199"),
        *("(555) 010-0199", "555.010.0199", "1-800-555-0199", "020 7946 0958", "01 99 00 12 34"),
        *("+4930901820", "07700900123", "0044 20 7946 0958"),
    ],
)
def test_contacts_are_masked(contact):
    assert masked(f"ask {contact}.") in ("ask <EMAIL>.", "ask <PHONE>.")


@pytest.mark.parametrize(
    "text",
    [
        "on 2019-03-04 10:30",
        "01.02.2020",
        "1920 x 1080",
        "1914-1918",
        "$1,299,000",
        "ISBN 978-3-16-148410-0",
        "me @home.",
        "id 123456789",
        "last call 12.03.2021",
        "mobile 2019-2020",
        "logo@2x.png",
    ],
)
def test_other_numbers_are_not(text):
    assert masked(text) == text


def test_boilerplate_and_file_names_spare_real_captions():
    junk = ["Image 3 of 12", "No image available", "logo", "Untitled-1", "...", "stock photo"]
    names = [
        "hero banner.PNG",
        "DSC01234",
        "Screenshot 2021-03-04 at 10.30.00",
        "3f2a9c1d4b5e6f708192",
    ]
    real = [
        "photo of a dog",
        "click beetle on a leaf",
        "P51 Mustang in flight",
        "logo of a bank",
        "猫",
    ]
    texts = pa.array(junk + names + real)
    assert texts.filter(words.is_boilerplate(texts)).to_pylist() == junk
    assert texts.filter(words.is_a_file_name(texts)).to_pylist() == names


def test_blocked_words_are_whole_words_where_a_script_has_any():
    texts = pa.array(["Ass.", "a class act", "c++ code", "ÉTÉ chaud", "société", "这是赌场啊"])
    found = words.has_any_of(["ass", "c++", "été", "赌场", ""], texts)
    assert found.tolist() == [True, False, True, True, False, True]


@pytest.mark.parametrize(
    ("text", "holding", "failing"),
    [
        ("score >= 0.3", ["0.30", 1, " 5e-1"], ["0.29", None, ""]),
        ("licence in [cc0, 'CC-BY']", ["CC0", "cc-by"], ["cc-by-nc", None]),
        ("classes != cat", [["dog"], [], None], [["dog", "cat"]]),
        ("nsfw == false", [False, "FALSE"], [True, None]),
        ("taken < 2020-01-01", ["2019-12-31"], ["2020-01-02"]),
        ("source contains Flickr.com", ["http://flickr.com/1"], ["x"]),
        ("id == 12345678901234567", [12345678901234567], [12345678901234568]),
    ],
)
def test_conditions(text, holding, failing):
    assert list(filter(Condition.parse(text).holds, holding + failing)) == holding


def test_conditions_and_functions_see_kept_columns_and_an_edit_reruns(project):
    project.captioned([FINE] * 4)
    table = "".join(f"photos/{n}.jpg,{FINE},{n / 10}\n" for n in range(4))
    project.write("list.csv", f"image,caption,Similarity\n{table}")
    raw = {"source": "list.csv", "keep_columns": "Similarity"}
    function = "def keep(row):\n    return row['image'].width and row['Similarity'] != '0.%d'\n"
    for refused in (2, 3):
        project.write("own.py", function % refused)
        rows = project.curate(raw=raw, where=["similarity > 0", "width >= 100"], keep_if="own:keep")
        assert reasons(rows) == {"photos/0.jpg": "where", f"photos/{refused}.jpg": "keep_if"}
    failed = project.run(expect_ok=False, overrides={"data.where": "similarty > 0"})
    assert "Did you mean Similarity?" in failed.steps["data"].error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": "width"}, "is no condition"),
        ({"rewrite": {"(?<=a)b": ""}}, "cannot be used"),
        ({"top_share": 0.5}, "needs a model"),
        ({"keep_if": "absent:keep"}, "absent.py does not exist"),
        ({"decontaminate": "raw"}, "also in from"),
        ({"freeze_test": "v1", "splits": {"a": 0.5, "b": 0.5}}, "needs a split called test"),
    ],
)
def test_wrong_settings_are_refused_before_any_work(project, settings, message):
    project.captioned([FINE])
    with pytest.raises(pipeline.SettingsError, match=message):
        project.curate(**settings)


def test_scores_are_kept_so_that_a_new_threshold_scores_nothing(project):
    project.colours(each=8)
    for name in ("red", "green", "blue"):
        for number in range(8):
            other = "green" if name == "red" else "red"
            project.write(f"photos/{name}/{number}.txt", other if number == 0 else name)
    project.define(
        tagged={"stage": "labels", "source": "photos", "prompts": ["{}"]},
        judge=TINY_MODEL | {"from": "tagged", "max_steps": 40},
        raw={"stage": "ingest", "source": "photos"},
        data={"stage": "curate", "from": "raw", "score_with": "judge", "top_share": 21 / 24},
    )
    assert project.run().steps["data"].metrics["processed"] == 24
    rows = project.rows()
    assert reasons(rows) == {f"{name}/0.png": "top_share" for name in ("red", "green", "blue")}
    middle = sorted(row.match_score for row in rows.values())[12]
    again = project.run(overrides={"data.top_share": None, "data.min_score": middle}).steps["data"]
    assert (again.metrics["processed"], again.metrics["rejected/min_score"]) == (0, 12)


def test_sampling_is_exact_and_nested(project):
    project.captioned([FINE] * 30)
    tenth, third = (set(captions(project.curate(sample=amount))) for amount in (0.1, 10))
    assert (len(tenth), len(third)) == (3, 10)
    assert tenth < third != set(captions(project.curate(sample=10, seed=1)))


def test_shuffled_shards_are_even_plain_and_hold_the_same_bytes(project):
    project.captioned([f"{FINE} {n}" for n in range(23)])
    settings = {"shuffle": True, "shard_size": 5, "splits": {"all": 1}, "rewrite": {"dog": "cat"}}
    project.curate(**settings)
    data, raw = project.dataset(), project.dataset("raw")
    rows = list(data.rows())
    assert [row.key for row in rows] != [row.key for row in raw.rows()]
    assert list(Counter(row.tar for row in rows).values()) == [5, 5, 5, 5, 3]
    with (project.root / rows[0].tar).open("rb") as stream:
        first = list(
            webdataset.tariterators.group_by_keys(
                webdataset.tariterators.tar_file_expander([{"url": "", "stream": stream}])
            )
        )
    assert [(s["__key__"], s["txt"].decode()) for s in first] == [(r.key, r.text) for r in rows[:5]]
    assert set(data.images(rows)) == set(raw.images(list(raw.rows())))

    (project.root / rows[7].tar).unlink()
    again = project.run().steps["data"]
    assert (again.metrics["shards_built"], again.digest) == (1, data.output.digest)


def test_two_sources_with_the_same_names_keep_all_their_samples(project):
    project.captioned([FINE] * 3, "one")
    for number in range(3):
        (
            project.write(f"two/{number}.jpg", scene(10 + number)),
            project.write(f"two/{number}.txt", FINE),
        )
    steps = {name: {"stage": "ingest", "source": name} for name in ("one", "two")}
    project.define(**steps, data={"stage": "curate", "from": ["one", "two"]})
    project.run()
    assert len({row.key for row in project.dataset().rows()}) == 6


def test_spread_over_ray_in_many_partitions_it_gives_the_same_dataset(project, monkeypatch):
    project.captioned([f"{FINE} {n % 25}" if n % 9 else "a dog on a rock" for n in range(60)])
    for number in range(0, 60, 4):
        project.write(f"photos/copy{number}.jpg", scene(number, (96, 72)))
        project.write(f"photos/copy{number}.txt", f"{FINE} {number % 25}")
    monkeypatch.setattr(writer.write_dataset, "__defaults__", (9,))
    settings = {"max_caption_repeats": 4, "vocabulary": 40, "dedup": "near", "sample": 0.9}
    settings |= {"splits": {"train": 0.7, "test": 0.3}, "shuffle": True, "shard_size": 16}
    alone = project.curate(**settings)
    assert {"max_caption_repeats", "dedup", "sample"} <= set(reasons(alone).values())
    digest = project.result.steps["data"].digest

    monkeypatch.setattr(corpus, "BLOCK_BYTES", 12_000)
    spread = project.curate(**settings, max_words=99)
    assert statuses(project.result)["data"] == "ran"
    assert len(project.dataset().output.files) > corpus.MOST_BLOCKS_WITHOUT_RAY
    assert (spread, project.result.steps["data"].digest) == (alone, digest)
    assert not list(project.root.rglob("*.arrow"))
