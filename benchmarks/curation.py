"""Times `curate` beside a webdataset loop and Data-Juicer, and on ten times the index."""

import argparse
import csv
import json
import random
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from benchmarks.common import KEEP_FREED_MEMORY, SHARDMILL, data_folder, timed

RULES = {"min_words": 8, "min_image_size": 200, "max_aspect_ratio": 3}
COPY_SHARE = 0.05
PEER = Path(__file__).with_name("curation_peer.py")


@cache
def photos() -> list[np.ndarray]:
    paths = sorted((data_folder() / "photos/small").iterdir())
    return [np.asarray(Image.open(path).convert("RGB").resize((480, 400))) for path in paths]


def write_picture(folder: Path, number: int) -> None:
    """Two photos' halves. Some numbers repeat the one before, compressed harder."""
    is_a_copy = random.Random(-number).random() < COPY_SHARE
    chance, halves = random.Random(number - is_a_copy), []
    for _ in range(2):
        top, left = chance.randrange(144), chance.randrange(310)
        halves.append(chance.choice(photos())[top : top + 256, left : left + 170])
    data = simplejpeg.encode_jpeg(np.hstack(halves), 60 if is_a_copy else 90, "RGB", "420")
    (folder / f"images/{number}.jpg").write_bytes(data)


def alt_texts(count: int) -> list[str]:
    lines = (data_folder() / "web/cc3m-validation.tsv").read_text().splitlines()
    return [line.partition("\t")[0] for line in random.Random(0).choices(lines, k=count)]


def prepare(folder: Path, count: int) -> Path:
    """Returns a pipeline whose first step has been run."""
    (folder / "images").mkdir()
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(write_picture, folder), range(count), chunksize=500))
    rows = [(f"{folder}/images/{n}.jpg", text) for n, text in enumerate(alt_texts(count))]
    with (folder / "list.csv").open("w") as table:
        csv.writer(table).writerows([("image", "caption"), *rows])
    lines = (json.dumps({"text": text, "images": [image]}) + "\n" for image, text in rows)
    (folder / "list.jsonl").write_text("".join(lines))
    return write_pipeline(folder / "files.yaml", {"stage": "ingest", "source": "list.csv"})


def write_pipeline(file: Path, raw: dict[str, object]) -> Path:
    file.write_text(
        json.dumps({"steps": {"raw": raw, "clean": {"stage": "curate", "from": "raw"}}})
    )
    return file


def curate(file: Path, **settings: object) -> tuple[float, int]:
    sets = [part for key, value in settings.items() for part in ("--set", f"clean.{key}={value}")]
    timing = timed([SHARDMILL, "run", file, *sets, "--json"])
    return timing.seconds, json.loads(timing.output)["steps"]["clean"]["metrics"]["samples"]


def show(name: str, ours: tuple[float, int], peer: str, theirs: tuple[float, int]) -> None:
    print(
        f"{name}: ours {ours[0]:.1f} s, kept {ours[1]:,}; "
        f"{peer} {theirs[0]:.1f} s, kept {theirs[1]:,}; {theirs[0] / ours[0]:.1f}x",
        flush=True,
    )


def ask_peer(python: str, *arguments: object) -> tuple[float, int]:
    timing = timed([python, PEER, *arguments], KEEP_FREED_MEMORY)
    return timing.seconds, int(timing.output.split()[-1])


def rule_change(folder: Path, count: int) -> None:
    """Both start from the same shards, of which ours has made its index."""
    files = prepare(folder, count)
    timed([SHARDMILL, "run", files, "--until", "raw"])
    timed([SHARDMILL, "export", files, "raw", folder / "shards"])
    shutil.rmtree(folder / ".shardmill"), shutil.rmtree(folder / "images")
    file = write_pipeline(folder / "shards.yaml", {"stage": "ingest", "source": "shards"})
    print(f"Importing the shards, once: {curate(file, min_words=3)[0]:.1f} s", flush=True)
    ours = curate(file, min_words=RULES["min_words"])
    for processes in (1, 2):
        theirs = ask_peer(sys.executable, "loop", folder, json.dumps(RULES), processes)
        show("A caption rule changes", ours, f"webdataset in {processes} process(es)", theirs)


def deduplication(folder: Path, count: int, juicer: str) -> None:
    """Both start from image files and a list."""
    file = prepare(folder, count)
    importing = timed([SHARDMILL, "run", file, "--until", "raw"]).seconds
    seconds, kept = curate(file, **RULES, dedup="near")
    for peer in ("juicer", "imagehash"):
        theirs = ask_peer(juicer, peer, folder, json.dumps(RULES), 2)
        show("Rules and near-copies", (seconds, kept), peer, theirs)
        show("The same with our ingest", (importing + seconds, kept), peer, theirs)


def growth(folder: Path, count: int) -> None:
    """On made-up indexes whose fingerprints are already known, so no pixels are read."""
    (folder / "images").mkdir()
    write_picture(folder, 0)
    shutil.copy(Path(__file__).with_name("curation_index.py"), folder)
    for rows in (count, 10 * count):
        raw = {"stage": "curation_index:MadeUp", "rows": rows, "image": "images/0.jpg"}
        file = write_pipeline(folder / f"{rows}.yaml", raw)
        timed([SHARDMILL, "run", file, "--until", "raw"])
        align, near = curate(file, preset="align"), curate(file, preset="align", dedup="near")
        print(
            f"{rows:,} rows: preset align {align[0]:.1f} s; with dedup: near {near[0]:.1f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["rule", "dedup", "growth"])
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--peer", help="A Python with py-data-juicer, imagededup and imagehash.")
    arguments = parser.parse_args()
    jobs = {
        "rule": rule_change,
        "growth": growth,
        "dedup": partial(deduplication, juicer=arguments.peer),
    }
    with tempfile.TemporaryDirectory() as scratch:
        jobs[arguments.job](Path(scratch), arguments.samples)


if __name__ == "__main__":
    main()
