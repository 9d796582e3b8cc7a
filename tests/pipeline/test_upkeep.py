import threading

import pytest

import pipeline
from pipeline.leases import hold_lease
from pipeline.loading import load
from tests.helpers import scene, statuses, wait_until
from tests.stages.test_curate import FINE, TINY_MODEL
from tests.web import reply


def serve(project, site, count=6, **settings):
    """A list of URLs in shards of three."""
    site.routes = {f"{n}.jpg": reply(200, scene(n)) for n in range(count)}
    project.write(
        "urls.csv",
        "url,caption\n" + "".join(f"{site.url('')}{n}.jpg,{FINE}\n" for n in range(count)),
    )
    web = {"stage": "ingest", "source": "urls.csv", "allow_hosts": "127.0.0.1", "shard_size": 3}
    project.define(
        web=web | {"robots_txt": False} | settings, data={"stage": "curate", "from": "web"}
    )
    return project.run()


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_reprocess_redoes_just_the_chosen_shard_each_time(project, site):
    first = serve(project, site)
    for _ in range(2):
        tars = pipeline.verify(project.file).shards["web"]
        chosen = {row.source for row in project.dataset("web").rows() if row.tar == tars[1]}
        site.log.clear()
        again = pipeline.reprocess(project.file, "web", shards=[1], quiet=True).steps["web"]
        assert {site.url(path) for path in site.requests} == chosen
        assert (again.metrics["shards_built"], again.digest) == (1, first.steps["web"].digest)
        assert project.run().steps["data"].digest == first.steps["data"].digest
    assert pipeline.verify(project.file).ok
    with pytest.raises(pipeline.SettingsError, match="it has 0 to 1"):
        pipeline.reprocess(project.file, "web", shards=[2])
    with pytest.raises(pipeline.SettingsError, match="only points into"):
        pipeline.reprocess(project.file, "data", shards=[0])


def test_verify_finds_one_flipped_bit_and_repair_fetches_only_that_image(project, site):
    first = serve(project, site)
    row = project.dataset().first_rows(1)[0]
    flip(project.root / row.tar, row.offset + 100)
    (damage,) = pipeline.verify(project.file).damaged
    assert (damage.path, damage.fault, list(damage.steps)) == (row.tar, "changed", ["web", "data"])

    site.log.clear()
    repaired = pipeline.verify(project.file, repair=True, quiet=True)
    assert [site.url(path) for path in site.requests] == [row.source]
    assert repaired.repair.steps["data"].digest == first.steps["data"].digest
    assert pipeline.verify(project.file).damaged == []


@pytest.mark.parametrize("pattern", ["images/*/*.parquet", "steps/*/*/index-*.parquet"])
def test_a_damaged_index_is_rebuilt_without_fetching(project, site, pattern):
    serve(project, site)
    flip(min(project.root.glob(pattern)), 50)
    site.log.clear()
    assert len(pipeline.verify(project.file, repair=True, quiet=True).damaged) == 1
    assert pipeline.verify(project.file).damaged == []
    project.run(overrides={"web.min_image_size": 2})
    assert list(site.requests) == []


def define_training(project):
    project.captioned([f"{FINE} {n}" for n in range(8)])
    project.define(
        data={"stage": "ingest", "source": "photos"},
        model=TINY_MODEL | {"from": "data", "max_steps": 1},
    )


def test_gc_lists_first_and_keeps_the_current_tagged_and_registered(project):
    define_training(project)
    sizes = (40, 50, 60, 70)
    runs = {size: project.run(overrides={"data.image_size": size}) for size in sizes[:3]}
    runs[70] = project.run(overrides={"data.image_size": 70}, until="data")
    project.run()
    client = project.mlflow().client
    client.set_tag(runs[40].run_id, "keep", "for the paper")
    name = client.create_registered_model(project.folder.parent.name).name
    client.create_model_version(name, runs[50].steps["model"].output)
    project.write(".shardmill/notes.txt", "mine")

    before = set(project.root.rglob("*.tar"))
    assert pipeline.gc(project.file).bytes > 0
    assert set(project.root.rglob("*.tar")) == before
    assert pipeline.gc(project.file, yes=True).removed
    assert pipeline.gc(project.file).garbage == []

    def actions(size):
        return {
            step.action
            for step in pipeline.plan(project.file, overrides={"data.image_size": size}).values()
        }

    assert [actions(size) for size in (*sizes, None)] == [{"reuse"}] * 2 + [{"run"}] * 2 + [
        {"reuse"}
    ]
    assert len(list(project.root.glob("images/*/*.tar"))) == 3
    assert pipeline.verify(project.file).ok
    assert (project.root / "notes.txt").exists()


def test_gc_keeps_images_that_a_looser_rule_would_want(project, site):
    serve(project, site)
    site.routes["big.jpg"] = reply(200, scene(99, (250, 250)))
    with (project.folder / "urls.csv").open("a") as file:
        file.write(f"{site.url('')}big.jpg,{FINE}\n")
    strict = {"web.min_image_size": 200, "web.max_rejected": 1}
    project.run(overrides=strict)
    assert pipeline.gc(project.file, yes=True, overrides=strict).removed
    site.log.clear()
    assert project.run().steps["data"].metrics["samples"] == 7
    assert list(site.requests) == []


def test_gc_beside_a_running_job_takes_nothing_that_the_job_uses(project, site):
    serve(project, site)
    project.run(overrides={"data.min_words": 2})
    released = threading.Event()
    site.routes["late.jpg"] = lambda request: released.wait() and reply(200, scene(50))(request)
    old = (project.folder / "urls.csv").read_text()
    project.write("longer.csv", f"{old}{site.url('')}late.jpg,{FINE}\n")
    project.write("urls.csv", "".join(old.splitlines(True)[:2]))
    project.run()
    results = []
    job = threading.Thread(
        target=lambda: results.append(project.run(overrides={"web.source": "longer.csv"}))
    )
    job.start()
    wait_until(lambda: "late.jpg" in list(site.requests))
    freed = pipeline.gc(project.file, keep=0, yes=True)
    released.set()
    job.join()
    assert freed.removed
    assert "All shards stay, since web has not finished." in freed.notes
    assert results[0].steps["web"].metrics["processed"] == 1
    assert pipeline.verify(project.file).ok


def test_a_step_waits_while_something_is_being_removed(project):
    project.captioned([FINE])
    project.define(data={"stage": "ingest", "source": "photos"})
    results = []
    job = threading.Thread(target=lambda: results.append(project.run()))
    with hold_lease(load(project.file), removing=True):
        job.start()
        wait_until(lambda: list(project.root.glob("runs/*/*.json")))
        job.join(1)
        assert not (project.root / "images").exists()
    job.join()
    assert statuses(results[0]) == {"data": "ran"}


def test_a_failed_run_does_not_push_out_the_last_good_results(project):
    project.captioned([FINE])
    project.curate(min_words=2)
    good = project.dataset()
    project.run(expect_ok=False, overrides={"data.min_words": 99})
    pipeline.gc(project.file, yes=True, overrides={"data.min_words": 99})
    assert len(list(good.rows())) == 1


def test_repair_removes_nothing_without_its_source_and_names_other_pipelines(project):
    project.captioned([FINE] * 2)
    rows = project.curate()
    project.run(overrides={"name": "another"})
    flip(tar := project.root / rows["0.jpg"].tar, 600)
    moved = (project.folder / "photos").rename(project.folder / "moved")
    with pytest.raises(pipeline.SettingsError, match="does not exist"):
        pipeline.verify(project.file, repair=True)
    assert tar.exists()
    moved.rename(project.folder / "photos")
    result = pipeline.verify(project.file, repair=True, quiet=True)
    assert (result.repair.ok, result.ok) == (True, False)
    assert "another/raw" in result.damaged[0].steps
