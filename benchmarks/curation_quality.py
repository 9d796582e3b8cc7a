"""How well `curate` finds planted copies and swapped captions."""

import argparse
import csv
import json
import random
import shutil
import tempfile
from pathlib import Path

from PIL import Image

import pipeline
from benchmarks.common import data_folder
from stages.shards.index import Row

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
SWAPPED_SHARE = 0.3


def curated(folder: Path, raw: dict[str, str], **settings: object) -> list[Row]:
    steps = {"raw": raw, "clean": {"stage": "curate", "from": "raw"} | settings}
    (file := folder / "pipeline.yaml").write_text(json.dumps({"steps": steps}))
    assert pipeline.run(file).ok
    return list(pipeline.dataset(file, "clean").all_rows())


def plant_copy(original: Path, stem: Path, chance: random.Random) -> None:
    image, scale = Image.open(original).convert("RGB"), chance.uniform(0.5, 1.25)
    copy = image.resize([round(side * scale) for side in image.size], chance.choice(FILTERS))
    copy.save(f"{stem}.{chance.choice(['jpg', 'jpg', 'webp'])}", quality=chance.randint(40, 90))


def copies(folder: Path) -> None:
    data, chance = data_folder(), random.Random(0)
    (folder / "images").mkdir()
    originals = sorted([*data.glob("photos/*/*"), *data.glob("flickr8k/images/*")])
    for number, path in enumerate(originals):
        shutil.copy(path, folder / f"images/{number}-original{path.suffix}")
        plant_copy(path, folder / f"images/{number}-copy", chance)
    raw = {"stage": "ingest", "source": "images"}
    rows = curated(folder, raw, dedup="near")
    groups: dict[str, set[str]] = {}
    kept = set()
    for row in rows:
        picture = row.source.partition("-")[0]
        groups.setdefault(picture, set()).add(row.copy_of or row.key)
        kept |= set() if row.reason else {picture}
    found = sum(len(own) == 1 for own in groups.values())
    print(f"Found {found:,} of {len(groups):,} planted copies: {found / len(groups):.4f}.")
    print(f"Lost {len(groups) - len(kept)} distinct images: {1 - len(kept) / len(groups):.3%}.")


def captions(folder: Path, count: int, model: str, top_share: float) -> None:
    flickr, chance = data_folder() / "flickr8k", random.Random(0)
    with (flickr / "val.csv").open() as table:
        pairs = list({row[0]: row[1] for row in list(csv.reader(table))[1:]}.items())[:count]
    swapped = chance.sample(range(count), round(SWAPPED_SHARE * count))
    donors = dict(zip(swapped, [*swapped[1:], swapped[0]], strict=True))
    with (folder / "pairs.csv").open("w") as table:
        rows = [
            (image, pairs[donors.get(n, n)][1], n in donors) for n, (image, _) in enumerate(pairs)
        ]
        csv.writer(table).writerows([("image", "caption", "swapped"), *rows])
    raw = {"stage": "ingest", "source": "pairs.csv", "images": str(flickr)}
    rows = curated(folder, raw | {"keep_columns": "swapped"}, score_with=model, top_share=top_share)
    for name, mark in (("swapped", "True"), ("other", "False")):
        gone = [bool(row.reason) for row in rows if mark in row.columns]
        print(f"Removed {sum(gone)} of {len(gone)} {name} captions: {sum(gone) / len(gone):.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["copies", "captions"])
    parser.add_argument("--pairs", type=int, default=500)
    parser.add_argument("--model", default="hf:google/siglip-base-patch16-224")
    parser.add_argument("--top-share", type=float, default=0.66)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.check == "copies":
            copies(Path(scratch))
        else:
            captions(Path(scratch), arguments.pairs, arguments.model, arguments.top_share)


if __name__ == "__main__":
    main()
