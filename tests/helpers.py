import io
import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import yaml
from PIL import Image

import pipeline
from pipeline.loading import load

COMMAND = str(Path(sys.executable).with_name("shardmill"))
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}


def picture(seed=0, colour=(128, 128, 128), size=(40, 32), format="PNG", **options):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    return encoded(
        Image.fromarray((noise + colour).clip(0, 255).astype("uint8")), format, **options
    )


def encoded(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def tar_of(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, data in members:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Project:
    def __init__(self, folder, tracking):
        self.folder, self.tracking = folder, tracking
        self.file, self.root = folder / "pipeline.yaml", folder / ".shardmill"
        folder.mkdir(parents=True)

    def write(self, name, data):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    def colours(self, folder="photos", each=8, start=0):
        for number in range(start, start + each):
            for offset, (name, colour) in enumerate(COLOURS.items()):
                self.write(f"{folder}/{name}/{number}.png", picture(3 * number + offset, colour))

    def captioned(self, captions, folder="photos", start=0, **options):
        """A scene for each caption, named by its number."""
        for number, caption in enumerate(captions, start):
            self.write(f"{folder}/{number}.jpg", scene(number, **options))
            self.write(f"{folder}/{number}.txt", caption)

    def curate(self, **settings):
        """Ingests `photos` and curates it. Returns the rows by source, rejected ones included."""
        raw = {"stage": "ingest", "source": "photos"} | settings.pop("raw", {})
        self.define(raw=raw, data={"stage": "curate", "from": "raw"} | settings)
        self.result = self.run()
        return self.rows()

    def define(self, head=None, **steps):
        for settings in steps.values():
            if "from_" in settings:
                settings["from"] = settings.pop("from_")
        head = {"name": self.folder.parent.name, "tracking": self.tracking} | (head or {})
        self.file.write_text(yaml.safe_dump(head | {"steps": steps}, sort_keys=False))

    def run(self, expect_ok=True, **options):
        result = pipeline.run(self.file, quiet=True, **options)
        assert result.ok == expect_ok, {name: step.error for name, step in result.steps.items()}
        return result

    def dataset(self, step="data", split=None):
        return pipeline.dataset(self.file, f"{step}.{split}" if split else step)

    def build(self, stage, source, **settings):
        """Runs one step. Returns its rows by source, rejected ones included."""
        self.define(data={"stage": stage, "source": source, "max_rejected": 1} | settings)
        self.run()
        return self.rows()

    def rows(self, step="data"):
        return {row.source: row for row in self.dataset(step).all_rows()}

    def mlflow(self):
        from pipeline.experiment import Experiment

        return Experiment.open(load(self.file))

    def runs(self):
        experiment = self.mlflow()
        return experiment.client.search_runs([experiment.id], order_by=["start_time"])

    def start(self, *arguments, prefix=(), environment=None):
        """The command, in the project's folder and with an empty home."""
        (home := self.folder.parent / "home").mkdir(exist_ok=True)
        ours = ("RAY_", "MLFLOW_", "MPL", "GLOO_", "NCCL_", "XDG_", "AWS_")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        return subprocess.Popen(
            [*prefix, COMMAND, *map(str, arguments)],
            cwd=self.folder,
            env=inherited | {"HOME": str(home)} | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def command(self, *arguments, code=0, **options):
        process = self.start(*arguments, **options)
        output, errors = process.communicate(timeout=600)
        assert process.returncode == code, errors
        assert "Traceback" not in errors
        return json.loads(output) if "--json" in arguments else output + errors


def statuses(result):
    return {name: step.status for name, step in result.steps.items()}


def reasons(rows):
    return {source: row.reason for source, row in rows.items() if row.reason}


def captions(rows):
    return {source: list(row.captions) for source, row in rows.items() if not row.reason}


def classes(rows):
    return {source: list(row.classes) for source, row in rows.items() if not row.reason}


def scene(seed, size=(160, 120), format="JPEG", **options):
    """A picture with structure at every scale, as a photo has. The seed alone decides it."""
    rng = np.random.default_rng(seed)
    layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (3, 7, 18)]
    large = [np.asarray(layer.resize((320, 240), Image.Resampling.BICUBIC)) for layer in layers]
    whole = Image.fromarray(np.mean(large, 0).astype("uint8"))
    return encoded(whole.resize(size, Image.Resampling.LANCZOS), format, **options)
