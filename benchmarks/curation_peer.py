"""The peers' side of the curation benchmark. Each prints how many samples it kept."""

import json
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path


def filter_tar(min_words: int, tar: Path) -> int:
    """Nothing is decoded but the caption."""
    import webdataset

    kept = 0
    with webdataset.TarWriter(str(tar.with_suffix(".kept")), encoder=False) as writer:
        for sample in webdataset.WebDataset([str(tar)], shardshuffle=False):
            if len(sample["txt"].decode().split()) >= min_words:
                writer.write(sample)
                kept += 1
    return kept


def loop(folder: Path, rules: dict[str, int], processes: int) -> int:
    with ProcessPoolExecutor(processes) as pool:
        return sum(pool.map(partial(filter_tar, rules["min_words"]), folder.glob("shards/*.tar")))


def juicer(folder: Path, rules: dict[str, int], processes: int) -> int:
    side, aspect = rules["min_image_size"], rules["max_aspect_ratio"]
    recipe = {
        "dataset_path": str(folder / "list.jsonl"),
        "export_path": str(folder / "juiced/kept.jsonl"),
        "ds_cache_dir": str(folder / "cache"),
        "np": processes,
        "open_monitor": False,
        "op_fusion": True,
        "process": [
            {"words_num_filter": {"min_num": rules["min_words"]}},
            {"image_shape_filter": {"min_width": side, "min_height": side}},
            {"image_aspect_ratio_filter": {"min_ratio": 1 / aspect, "max_ratio": aspect}},
            {"image_deduplicator": {"method": "phash"}},
        ],
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    command = [Path(sys.executable).with_name("dj-process"), "--config", folder / "recipe.yaml"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return len((folder / "juiced/kept.jsonl").read_text().splitlines())


def hash_of(rules: dict[str, int], line: str) -> str | None:
    import imagehash
    from PIL import Image

    sample = json.loads(line)
    if len(sample["text"].split()) < rules["min_words"]:
        return None
    image = Image.open(sample["images"][0])
    short, long = sorted(image.size)
    if short < rules["min_image_size"] or long > rules["max_aspect_ratio"] * short:
        return None
    return str(imagehash.phash(image))


def imagehash(folder: Path, rules: dict[str, int], processes: int) -> int:
    """Like Data-Juicer, it drops only equal hashes, and so has no search to pay for."""
    lines = (folder / "list.jsonl").read_text().splitlines()
    with ProcessPoolExecutor(processes) as pool:
        return len(set(pool.map(partial(hash_of, rules), lines, chunksize=500)) - {None})


if __name__ == "__main__":
    peer, folder, rules, processes = sys.argv[1:]
    job = {"loop": loop, "juicer": juicer, "imagehash": imagehash}[peer]
    print(job(Path(folder), json.loads(rules), int(processes)))
