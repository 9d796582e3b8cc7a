"""Each test ends the command in mid-step, and runs the pipeline again."""

import os
import re
import signal
import tarfile
import threading
from contextlib import suppress

import psutil
import pytest

import pipeline
from tests.helpers import has_ended, picture, statuses, wait_until
from tests.web import usual


def stop(project, when, how=signal.SIGKILL):
    process = project.start("run", "pipeline.yaml")
    wait_until(lambda: when() or process.poll() is not None)
    assert process.poll() is None, process.communicate()[1]
    family = psutil.Process(process.pid).children(recursive=True)
    agents = [child for child in family if re.search("[aA]gent", title_of(child))]
    if how == signal.SIGINT:
        os.killpg(process.pid, how)  # As a terminal does.
    else:
        process.send_signal(how)
    errors = process.communicate()[1]
    for agent in agents:  # Idle, but they take a minute to give up on a Ray that was killed.
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    wait_until(lambda: all(map(has_ended, family)))
    return process.returncode, errors


def title_of(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline()[:3])
    return ""


def exported_keys(project):
    pipeline.export(project.file, "data", project.folder / "out")
    names = []
    for path in project.folder.glob("out/*.tar"):
        with tarfile.open(path) as tar:
            names += tar.getnames()
    return sorted(name.removesuffix(".jpg") for name in names if name.endswith(".jpg"))


def checkpoints_in(root):
    return list(root.glob("steps/*/checkpoints/*.json"))


def run_statuses(project):
    return sorted(run.info.status for run in project.runs())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_ingest(project, site, how):
    released = threading.Event()
    site.routes = {"7.png": lambda request: released.wait() and usual(request)}
    project.write("urls.txt", "\n".join(site.url(f"{number}.png") for number in range(40)))
    project.define(
        data={
            "stage": "ingest",
            "source": "urls.txt",
            "allow_hosts": "127.0.0.1",
            "shard_size": 10,
            "timeout": 600,
        }
    )

    def three_shards_are_done():
        return len(list(project.root.glob("images/*/*.json"))) == 3 and len(project.runs()) == 2

    code, errors = stop(project, three_shards_are_done, how)
    released.set()
    if how == signal.SIGINT:
        assert (code, run_statuses(project)) == (130, ["KILLED"] * 2)
        assert "Traceback" not in errors
    site.log.clear()
    assert project.run().steps["data"].metrics["processed"] == site.requests.total() == 10
    assert exported_keys(project) == sorted(row.key for row in project.rows().values())
    assert len(set(exported_keys(project))) == 40
    assert run_statuses(project) == ["FINISHED", "FINISHED", "KILLED", "KILLED"]


def test_labels(project):
    slow = picture(size=(900, 900))
    for number in range(120):
        project.write(f"photos/class{number % 3}/{number}.png", slow)
    project.define(data={"stage": "labels", "source": "photos", "shard_size": 5})
    stop(project, lambda: list(project.root.glob("images/*/*.json")))
    assert 0 < project.run().steps["data"].metrics["processed"] < 120
    assert len(exported_keys(project)) == len(set(exported_keys(project))) == 120
    assert "RUNNING" not in run_statuses(project)


@pytest.mark.parametrize("workers", [1, 2])
def test_pretrain_resumes_bit_for_bit(project, workers):
    project.colours()
    model = {
        "max_steps": 400 if workers == 1 else 60,  # Enough not to end before it is killed.
        "batch_size": 8,
        "checkpoint_every": 7,
        "workers": workers,
        "flip": True,
    }
    project.define(
        data={"stage": "labels", "source": "photos"},
        model={"stage": "pretrain", "method": "coca", "from_": "data"} | model,
    )
    stop(project, lambda: checkpoints_in(project.root))
    resumed = project.start("run", "pipeline.yaml")
    assert any("resuming from step" in line for line in iter(resumed.stderr.readline, ""))

    # Then one of its workers dies too.
    children = psutil.Process(resumed.pid).children(recursive=True)
    title = "RayTrainWorker" if workers > 1 else "ray::_call"
    next(child for child in children if title in title_of(child)).kill()
    assert "resuming from step" in resumed.stderr.read()
    assert resumed.wait() == 0

    unbroken = project.run(overrides={"root": "other", "model.checkpoint_every": None})
    assert project.run().steps["model"].digest == unbroken.steps["model"].digest
    assert len(list(project.root.glob("steps/*/checkpoints/*.safetensors"))) == 2
    trainings = [run.info.status for run in project.runs() if run.info.run_name == "model"]
    assert trainings == ["KILLED", "FINISHED", "FINISHED"]


def test_pretrain_resumes_on_another_number_of_workers(project):
    project.colours()
    model = {"max_steps": 40, "batch_size": 8, "checkpoint_every": 5, "precision": "fp32"}
    project.define(
        data={"stage": "labels", "source": "photos"},
        model={"stage": "pretrain", "method": "coca", "from_": "data", "lr": 1e-4} | model,
    )
    stop(project, lambda: checkpoints_in(project.root), signal.SIGINT)
    shared = project.run(overrides={"model.workers": 2, "model.sharding": "fsdp"}).steps["model"]
    alone = project.run(overrides={"root": "other"}).steps["model"]
    assert shared.metrics["loss"] == pytest.approx(alone.metrics["loss"], rel=1e-3)


def test_evaluate(project):
    project.colours()
    project.define(
        data={"stage": "labels", "source": "photos"},
        model={"stage": "pretrain", "method": "coca", "from_": "data", "max_steps": 2},
        scores={"stage": "evaluate", "model": "model", "from_": "data"},
    )
    project.run(until="model")
    stop(project, lambda: any(run.info.run_name == "scores" for run in project.runs()))
    again = project.run()
    assert statuses(again) == {"data": "cached", "model": "cached", "scores": "ran"}
    assert again.steps["scores"].metrics["samples"] == 24
    assert [run.info.status for run in project.runs() if run.info.run_name == "scores"] == [
        "KILLED",
        "FINISHED",
    ]


def test_two_runs_at_once_agree(standalone):
    standalone.colours(each=30)
    standalone.define(data={"stage": "labels", "source": "photos", "shard_size": 5})
    racers = [standalone.start("run", "pipeline.yaml") for _ in range(2)]
    errors = [racer.communicate()[1] for racer in racers]
    assert [racer.returncode for racer in racers] == [0, 0], errors
    assert len(exported_keys(standalone)) == len(set(exported_keys(standalone))) == 90
    assert len(list(standalone.root.glob("steps/*/manifest-*"))) == 1
    assert set(run_statuses(standalone)) == {"FINISHED"}
