"""Times the `predict` stage beside the bare model, and the command beside importing torch."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch

import pipeline
from benchmarks.common import SHARDMILL, data_folder, timed
from cluster.allocator import keep_freed_memory
from stages.embedding import images_per_batch, views_of
from stages.model_source import load_from, place_in

TIMED_BATCHES, TRIES = 16, 5


def write_pipeline(folder: Path, size: str, image_size: int, task: str) -> Path:
    data = data_folder()
    training = {"method": "coca", "size": size, "image_size": image_size, "batch_size": 64}
    steps = {
        "captions": {"stage": "ingest", "source": str(data / "flickr8k/train.csv")},
        "model": {"stage": "pretrain", "from": "captions", "max_steps": 150} | training,
        "images": {"stage": "ingest", "source": str(data / "cifar10/train")},
        "answers": {"stage": "predict", "model": "model", "from": "images", "task": task},
    }
    (file := folder / "pipeline.yaml").write_text(json.dumps({"steps": steps}))
    return file


@torch.inference_mode()
def bare_rate(file: Path, task: str) -> float:
    """On all cores, with the stage's batches already decoded."""
    keep_freed_memory()
    model, images = (
        load_from(place_in(str(file.parent / "model"))),
        pipeline.dataset(file, "images"),
    )
    size, cpu = images_per_batch(model.config.image_size), torch.device("cpu")
    rows = images.first_rows(size * TIMED_BATCHES)
    batches = views_of(images.images(rows), model.config.image_size, cpu).split(size)
    work = model.caption if task == "caption" else model.embed_images
    work(batches[0])
    started = time.monotonic()
    for batch in batches:
        work(batch)
    return len(rows) / (time.monotonic() - started)


def stage(file: Path, task: str) -> None:
    timed([SHARDMILL, "run", file, "--until", "images"])
    bare, timing = bare_rate(file, task), timed([SHARDMILL, "run", file, "--json"])
    rate = json.loads(timing.output)["steps"]["answers"]["metrics"]["processed"] / timing.seconds
    print(
        f"{task}: bare {bare:.0f} images/s; the whole command {rate:.0f} images/s "
        f"in {timing.seconds:.0f} s, {rate / bare:.0%}"
    )


def command(folder: Path) -> None:
    photo = min((data_folder() / "photos/small").iterdir())
    commands = (
        [sys.executable, "-c", "import torch"],
        [SHARDMILL, "predict", folder / "model", photo],
    )
    importing, answering = (min(timed(own).seconds for _ in range(TRIES)) for own in commands)
    print(f"import torch {importing:.2f} s; predict {answering:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--task", choices=["caption", "embed"], default="caption")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file = write_pipeline(Path(scratch), arguments.size, arguments.image_size, arguments.task)
        timed([SHARDMILL, "run", file, "--until", "model"])
        pipeline.export(file, "model", Path(scratch, "model"))
        command(Path(scratch))
        stage(file, arguments.task)


if __name__ == "__main__":
    main()
