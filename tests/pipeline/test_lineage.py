import base64

import pyarrow.parquet as pq
import pytest
import webdataset

import pipeline
from pipeline.leases import hold_lease
from pipeline.loading import load
from tests.documents import scan
from tests.helpers import encoded, scene, statuses, tar_of
from tests.stages.test_curate import FINE, TINY_MODEL
from tests.web import reply

SECRET = "Zoe at her front door"


def traces(root, *needles):
    """The files that hold any of these, as bytes, in base64 or in decoded parquet."""
    needles = [n.encode() if isinstance(n, str) else n for n in needles]
    needles += [base64.b64encode(needle)[:-4] for needle in needles]

    def contents(path):
        is_table = path.suffix == ".parquet"
        return str(pq.read_table(path).to_pylist()).encode() if is_table else path.read_bytes()

    files = (path for path in root.rglob("*") if path.is_file())
    return [path for path in files if any(map(contents(path).__contains__, needles))]


def relations(results):
    return {result.step: result.relation for result in results}


@pytest.fixture
def trained(project):
    project.captioned([SECRET, *(f"{FINE} {n}" for n in range(9))])
    project.captioned([FINE] * 3, "other", start=20)
    project.define(
        raw={"stage": "ingest", "source": "photos"},
        other={"stage": "ingest", "source": "other"},
        data={"stage": "curate", "from": "raw", "dedup": "near", "shard_size": 4},
        model=TINY_MODEL | {"from": "data", "max_steps": 1},
        heir=TINY_MODEL | {"from": "other", "init": "model", "max_steps": 1, "batch_size": 2},
        apart=TINY_MODEL | {"from": "other", "max_steps": 1, "batch_size": 2},
        scores={"stage": "evaluate", "model": "apart", "from": "raw"},
    )
    project.result = project.run()
    return project


def test_lineage_goes_from_a_sample_to_model_versions_and_back(trained):
    project, client = trained, trained.mlflow().client
    name = client.create_registered_model(project.folder.parent.name).name
    pipeline.export(project.file, "heir", project.folder / "exported")
    client.create_model_version(name, str(project.folder / "exported"))
    row = project.rows("raw")["0.jpg"]
    for subject in ("0.jpg", row.key, row.sha256, str(project.folder / "photos/0.jpg")):
        traced = pipeline.lineage(project.file, subject)
        assert relations(traced.datasets) == dict.fromkeys(("raw", "data"), f"kept in {row.split}")
        assert relations(traced.models) == {
            "model": "trained on it",
            "heir": "started from a model that trained on it",
        }
    assert relations(traced.scores) == {"scores": "scored on it"}
    assert traced.models[1].versions == [f"models:/{name}/1"]
    assert traced.models[0].runs == [project.result.run_id]

    for subject in ("heir", f"models:/{name}/1", project.result.steps["heir"].run_id):
        back = pipeline.lineage(project.file, subject)
        sources = {source for result in back.datasets for source in result.sources}
        assert sources == {str(project.folder / "photos"), str(project.folder / "other")}
    with pytest.raises(pipeline.SettingsError, match="Nothing in this root"):
        pipeline.lineage(project.file, "77.jpg")


def test_a_model_of_another_split_did_not_train_on_it(project):
    project.captioned([FINE] * 16)
    project.define(
        data={"stage": "ingest", "source": "photos", "splits": {"a": 0.5, "b": 0.5}},
        model=TINY_MODEL | {"from": "data.a", "validation": "data.b", "max_steps": 1},
    )
    project.run()
    for split, relation in (("a", "trained on it"), ("b", "validated on it")):
        row = project.dataset(split=split).first_rows(1)[0]
        shown = pipeline.forget(project.file, row.source)
        assert relations(shown.held_by.models) == {"model": relation}
        assert (len(shown.retrain), shown.erased) == (split == "a", False)


def test_forget_leaves_no_trace_and_a_rerun_brings_none_back(trained):
    project, image = trained, scene(0)
    project.write("photos/small.jpg", small := scene(0, (80, 60)))
    project.write("photos/small.txt", f"{SECRET}, smaller")
    project.run(until="data")
    page = pipeline.report(project.file)
    needles = (SECRET, image[700:900], small[700:900])
    artifacts = project.mlflow().client.list_artifacts
    assert len(traces(project.root, *needles)) > 5

    result = pipeline.forget(project.file, "photos/0.jpg", yes=True)
    assert [model.step for model in result.retrain] == ["model", "heir"]
    assert [(s.source, s.is_a_copy) for s in result.held_by.samples] == [
        ("0.jpg", False),
        ("small.jpg", True),
    ]
    assert traces(project.root, *needles) == []
    assert not (project.root / page).exists()
    assert artifacts(project.result.steps["raw"].run_id) == []
    assert [a.path for a in artifacts(project.result.steps["other"].run_id)] == ["samples.png"]
    assert pipeline.verify(project.file).ok
    assert len(project.dataset("raw")) == 9
    tars = [str(tar) for tar in project.root.glob("shards/*.tar")]
    read = webdataset.WebDataset(tars, shardshuffle=False, empty_check=False)
    assert {sample["txt"].decode() for sample in read} == {f"{FINE} {n}" for n in range(9)}

    project.write("photos/renamed.jpg", image), project.write("photos/renamed.txt", SECRET)
    again = project.run(overrides={"raw.image_size": 100})
    assert again.steps["raw"].metrics["rejected/forgotten"] == 3
    assert [statuses(again)[step] for step in ("model", "heir", "apart")] == [
        "ran",
        "ran",
        "cached",
    ]
    assert traces(project.root, *needles) == []
    traced = pipeline.lineage(project.file, "0.jpg")
    assert [(model.step, model.is_latest) for model in traced.models] == [
        ("model", False),
        ("heir", False),
    ]


def test_a_forgotten_url_is_not_fetched_again_and_leaves_the_crawl(project, site):
    site.routes = {f"{n}.jpg": reply(200, scene(n)) for n in range(3)}
    tags = [f'<img src="{site.url(n)}.jpg" alt="{FINE if n else SECRET}">' for n in range(3)]
    project.write("pages/a.html", "".join([*tags, '<img src="own.jpg" alt="Max in his garden">']))
    project.write("pages/own.jpg", scene(7))
    project.define(
        links={"stage": "crawl", "source": "pages"},
        data={"stage": "ingest", "from": "links", "allow_hosts": "127.0.0.1", "robots_txt": False},
    )
    project.run()
    needles = (SECRET, "Max in his garden", scene(0)[700:900], scene(7)[700:900])
    for subject in (f"{site.url('')}0.jpg", "own.jpg"):
        pipeline.forget(project.file, subject, yes=True)
    assert traces(project.root, *needles) == []
    site.log.clear()
    assert project.run(overrides={"data.image_size": 64}).steps["data"].metrics["samples"] == 2
    assert sorted(site.requests) == ["1.jpg", "2.jpg"]
    assert traces(project.root, *needles) == []


def test_forget_reaches_the_caches_of_imported_shards_and_a_frozen_test_set(project):
    members = [
        (f"{n}.{e}", own)
        for n in range(12)
        for e, own in (("jpg", scene(n)), ("txt", f"No. {n}: {SECRET}"))
    ]
    project.write("in.tar.gz", tar_of(members, "w:gz"))
    settings = {
        "raw": {"source": "in.tar.gz"},
        "splits": {"a": 0.5, "test": 0.5},
        "freeze_test": "v",
    }
    project.curate(**settings)
    test = project.dataset(split="test")
    (row,) = test.first_rows(1)
    needles = (row.text, next(test.images([row]))[700:900])
    pipeline.forget(project.file, row.source, yes=True)
    assert traces(project.root, *needles) == []
    project.curate(**settings | {"raw": {"source": "in.tar.gz", "min_image_size": 2}})
    assert len(project.dataset(split="test")) == len(test) - 1
    assert traces(project.root, *needles) == []


def test_a_name_that_two_sources_share_needs_its_path_even_if_the_file_is_gone(project):
    project.captioned([FINE] * 2, "one")
    project.write("two/0.jpg", scene(5)), project.write("two/0.txt", FINE)
    project.define(**{name: {"stage": "ingest", "source": name} for name in ("one", "two")})
    project.run()
    with pytest.raises(pipeline.SettingsError, match=r"different files in .*one and .*two"):
        pipeline.forget(project.file, "0.jpg", yes=True)
    (project.folder / "one/0.jpg").unlink()
    result = pipeline.forget(project.file, "one/0.jpg", yes=True)
    assert list(relations(result.held_by.datasets)) == ["one"]
    assert project.run().steps["two"].metrics["samples"] == 1


def test_a_takedown_that_could_not_finish_is_finished_by_the_next_run(project, monkeypatch):
    project.captioned([SECRET, FINE, FINE])
    project.curate()
    with hold_lease(load(project.file)), pytest.raises(pipeline.Failure, match="is blocked, but"):
        pipeline.forget(project.file, "0.jpg", yes=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr("pipeline.upkeep.erasure._amend_datasets", lambda *arguments: 1 / 0)
        project.run()
    assert project.run().steps["data"].metrics["samples"] == 2
    assert traces(project.root, SECRET, scene(0)[700:900]) == []
    assert pipeline.verify(project.file).ok


def test_documents_that_share_a_blank_page_are_neither_erased_nor_split_together(project):
    for name in "abcdefgh":
        pages = [scan([f"Contract {name * 3}"], (400, 200)), scan([], (400, 200))]
        project.write(
            f"docs/{name}.tiff", encoded(pages[0], "TIFF", save_all=True, append_images=pages[1:])
        )
    project.curate(raw={"stage": "ocr", "source": "docs"}, splits={"x": 0.5, "y": 0.5})
    assert {row.split for row in project.dataset().rows()} == {"x", "y"}
    result = pipeline.forget(project.file, project.rows()["a.tiff"].key, yes=True)
    assert [sample.source for sample in result.held_by.samples] == ["a.tiff"] * 2
    assert project.run(overrides={"raw.max_rejected": 0}).steps["raw"].metrics["samples"] == 14
    assert traces(project.root, "Contract aaa") == []


def test_an_imported_sample_is_found_by_the_url_that_img2dataset_recorded(project):
    members = [(f"{n}.jpg", scene(n)) for n in range(2)] + [("0.txt", SECRET), ("1.txt", FINE)]
    project.write("in.tar", tar_of([*members, ("0.json", '{"url": "http://127.0.0.1/0"}')]))
    project.curate(raw={"source": "in.tar"})
    pipeline.forget(project.file, "http://127.0.0.1/0", yes=True)
    assert traces(project.root, SECRET, "http://127.0.0.1/0") == []
