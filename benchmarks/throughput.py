"""Samples a second of the loader and of training, beside open_clip's. It needs no Ray or MLflow."""

import argparse
import csv
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.common import ask_open_clip, data_folder
from cluster.allocator import keep_freed_memory
from cluster.session import Cluster
from cluster.storage import Storage
from stages.images.convert import convert
from stages.images.settings import PixelSettings
from stages.models.coca import Coca, CocaConfig
from stages.models.precision import compute_dtype
from stages.models.tokenizer import Tokenizer
from stages.pretrain.building import captions_of
from stages.pretrain.feeding import feed
from stages.pretrain.layout import lay_out
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Schedule
from stages.pretrain.optimizers import build_optimizers
from stages.pretrain.team import Team
from stages.pretrain.trainer import Trainer
from stages.shards.dataset import Dataset
from stages.shards.export import export_dataset
from stages.shards.index import Row, from_parquet, to_rows
from stages.shards.pool import Pool
from stages.shards.writer import write_dataset
from stages.stage import Context

B32, B32_RECIPE = Coca.sizes["b32"]
PEERS_B32 = replace(B32, vocabulary=49_408, queries=256, context=76)
PEERS_SMALL = replace(
    PEERS_B32, image_size=64, patch=8, image_width=192, image_layers=6, image_hidden=768,
    width=192, heads=3, text_layers=3, text_hidden=768,
)  # fmt: skip
SMALL_TEXT = {"width": 192, "heads": 3, "layers": 3}
SMALL = {
    "embed_dim": 192,
    "vision_cfg": {
        "image_size": 64,
        "patch_size": 8,
        "width": 192,
        "layers": 6,
        "attn_pooler_heads": 3,
    },
    "text_cfg": SMALL_TEXT,
    "multimodal_cfg": SMALL_TEXT | {"attn_pooler_heads": 3},
}
TUNED = "--fused-caption-loss --opt-kwargs fused=True --length-bucketing"
GPU_BATCH, GPU_WARM_UP, GPU_STEPS = 512, 75, 90
GPU_TUNED = f"--batch-size {GPU_BATCH} {TUNED} --bucket-chunk {GPU_BATCH}"
PEERS_ON_GPU: dict[str, dict[str, Any]] = {
    # Its padded captions do not fit in 80 GB at the full batch.
    "stock": {"model": "coca_ViT-B-32", "flags": f"--batch-size {GPU_BATCH // 2}"},
    "tuned": {
        "model": "coca2_ViT-B-32",
        "flags": f"{GPU_TUNED} --text-pad-multiple 4",
        "vocabulary": 49_408,
    },
    "tuned_compiled": {
        "model": "coca2_ViT-B-32",
        "flags": f"{GPU_TUNED} --text-pad-multiple 8 --torchcompile",
        "vocabulary": 49_408,
    },
}


class Variant(NamedTuple):
    """By default the peer's shape, batch and optimiser, and otherwise the stage's own settings."""

    config: CocaConfig = PEERS_B32
    batch_size: int = GPU_BATCH
    optimizer: str = "adamw"
    compiled: bool | None = None
    gpu_decode: bool = False


OURS_ON_GPU = {
    "eager": Variant(compiled=False),
    "compiled": Variant(),
    "gpu_decode": Variant(gpu_decode=True),
    "b32_compiled": Variant(B32, B32_RECIPE.batch_size, B32_RECIPE.optimizer),
}


def dataset_of(root: Path, pairs: Iterable[tuple[str, bytes]]) -> Dataset:
    """From captions with their JPEGs, without Ray."""
    storage = Storage(str(root))
    samples = (
        (Row(f"{number:032}", "", caption, format="jpg"), jpeg)
        for number, (caption, jpeg) in enumerate(pairs)
    )
    receipt = Pool(storage, "images").write_shard("all", samples)
    rows = to_rows(from_parquet(storage.read(receipt.index.path)))
    context = Context(storage, Cluster(), lambda event: None, "step")
    return Dataset(storage, write_dataset(context, rows, {receipt.tar.path: receipt.tar}, [], 0))


def make_shards(root: Path, samples: int, shard_size: int) -> Dataset:
    """Real photos at 256 px with real captions, as our dataset and as plain shards for the peer."""
    photos = [
        convert(path.read_bytes(), PixelSettings())
        for path in sorted(data_folder().glob("photos/small/*"))
    ]
    with (data_folder() / "flickr8k/train.csv").open() as file:
        captions = [row["caption"] for row in csv.DictReader(file)]
    pairs = zip(cycle(captions), cycle(photo.data for photo in photos))
    dataset = dataset_of(root, islice(pairs, samples))
    export_dataset(dataset, Storage(str(root / "plain")), shard_size)
    return dataset


def rate(
    work: Callable[[Any], object], batches: Iterator[Any], batch_size: int, warm_up: int, steps: int
) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    for batch in islice(batches, warm_up):
        work(batch)
    wait()
    started = time.monotonic()
    for batch in islice(batches, steps):
        work(batch)
    wait()
    return steps * batch_size / (time.monotonic() - started)


def trainer_for(
    dataset: Dataset,
    config: Any,
    device: torch.device,
    optimizer: str = "adamw",
    compiled: bool | None = None,
) -> Trainer:
    """Laid out as for a long run. The optimiser is the peer's unless another is named."""
    model = Coca(config, Tokenizer.train(captions_of(dataset), config.vocabulary))
    team, dtype = Team(device), compute_dtype("auto", device)
    lay_out(model, team, Schedule(1e-4, 0, steps=100_000), compiled=compiled)
    optimizers = build_optimizers(model, optimizer, 0.1, dtype)
    return Trainer(model, optimizers, Coca.loss_weights, team, lambda x: x, dtype)


def show(label: str, ours: float, **peers: float) -> None:
    compared = "".join(
        f"; {name} {theirs:,.1f} ({ours / theirs:.2f}x)" for name, theirs in peers.items()
    )
    print(f"{label}: ours {ours:,.1f} samples/s{compared}", flush=True)


def loaders(dataset: Dataset, peer: Callable[..., float]) -> None:
    """One process and one thread each, decoding every time, up to tensors and tokens."""
    torch.set_num_threads(1)
    collate = trainer_for(dataset, PEERS_SMALL, torch.device("cpu")).model.collator()
    for size in (224, 64):
        batches = feed(
            Loader([(dataset, 1)], batch_size=64, image_size=size),
            collate,
            0,
            torch.device("cpu"),
            1,
        )
        changes = SMALL | {"vision_cfg": SMALL["vision_cfg"] | {"image_size": size}}
        flags = "--device cpu --batch-size 64 --workers 1"
        theirs = peer(
            measure="loader",
            model="coca_ViT-B-32",
            changes=changes,
            flags=flags,
            warm_up=5,
            steps=60,
        )
        show(f"loader, {size} px", rate(lambda batch: None, batches, 64, 5, 60), open_clip=theirs)


def cpu_steps(dataset: Dataset, peer: Callable[..., float]) -> None:
    """Batches are made beforehand. Each side gets the precision that suits the processor."""
    device = torch.device("cpu")
    torch.set_num_threads(os.cpu_count() or 1)
    lowered = compute_dtype("auto", device) == torch.bfloat16
    flags = (
        f"--device cpu --batch-size 64 --workers 1 --precision {'amp_bf16' if lowered else 'fp32'}"
    )
    stock = peer(
        measure="step", model="coca_ViT-B-32", changes=SMALL, flags=flags, warm_up=1, steps=4
    )
    flags += f" {TUNED} --caption-loss-chunk-size 256 --bucket-chunk 64"
    tuned = peer(
        measure="step",
        model="coca2_ViT-B-32",
        changes=SMALL,
        flags=flags,
        vocabulary=49_408,
        warm_up=15,
        steps=25,
    )
    shapes = {
        "the peer's shape": PEERS_SMALL,
        "8,192 tokens, 16 queries": replace(PEERS_SMALL, vocabulary=8192, queries=16),
    }
    for name, config in shapes.items():
        trainer = trainer_for(dataset, config, device)
        batches = feed(
            Loader([(dataset, 1)], batch_size=64, image_size=64),
            trainer.model.collator(),
            0,
            device,
            1,
        )
        ours = rate(partial(trainer.step, lr=1e-4), iter(list(islice(batches, 40))), 64, 15, 25)
        show(f"step, {name}", ours, tuned=tuned, stock=stock)


def gpu_steps(dataset: Dataset, peer: Callable[..., float], variants: list[str]) -> None:
    """ViT-B/32, from JPEG shards on disk to the optimiser's step."""
    device, cpus, theirs = torch.device("cuda", 0), os.cpu_count() or 1, {}
    for name in filter(PEERS_ON_GPU.__contains__, variants):
        request = PEERS_ON_GPU[name]
        flags = f"{request['flags']} --device cuda --workers {cpus - 1} --dataset-resampled"
        theirs[name] = peer(
            measure="all", warm_up=GPU_WARM_UP, steps=GPU_STEPS, **request | {"flags": flags}
        )
        print(f"open_clip, {name}: {theirs[name]:,.1f} samples/s", flush=True)
    for name in filter(OURS_ON_GPU.__contains__, variants):
        config, batch_size, optimizer, compiled, gpu_decode = OURS_ON_GPU[name]
        torch.compiler.reset()  # Or the last variant's shapes would count as varying.
        trainer = trainer_for(dataset, config, device, optimizer, compiled)
        loader = Loader([(dataset, 1)], batch_size=batch_size, image_size=224)
        batches = feed(loader, trainer.model.collator(), 0, device, cpus, gpu_decode)
        step = partial(trainer.step, lr=1e-4)
        show(name, rate(step, batches, batch_size, GPU_WARM_UP, GPU_STEPS), **theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", help="the Python of an environment with open_clip_torch[training]"
    )
    variants = [*PEERS_ON_GPU, *OURS_ON_GPU]
    parser.add_argument("--gpu-variants", nargs="+", default=variants, choices=variants)
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = make_shards(Path(scratch), 30_000 if torch.cuda.is_available() else 10_000, 1000)
        peer = partial(ask_open_clip, options.peer, shards=Path(scratch, "plain"))
        if torch.cuda.is_available():
            gpu_steps(dataset, peer, options.gpu_variants)
        else:
            loaders(dataset, peer)
            cpu_steps(dataset, peer)


if __name__ == "__main__":
    main()
