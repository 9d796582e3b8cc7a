"""How soon `shardmill run` reaches the score that a tuned open_clip has after a fixed time."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

import pipeline
from benchmarks.common import SHARDMILL, ask_open_clip, data_folder, timed
from stages.labels.prompts import DEFAULT_PROMPTS, fill
from stages.models.precision import has_fast_bfloat16

PIPELINE = """\
steps:
  data:     {{stage: {stage}, source: "{train}"}}
  held_out: {{stage: {stage}, source: "{held_out}"}}
  model:    {{stage: pretrain, method: coca, from: data, flip: true, image_size: {image_size}}}
  scores:   {{stage: evaluate, model: model, from: held_out}}
"""
TASKS: dict[str, dict[str, Any]] = {
    "cifar10": {
        "stage": "labels", "train": "train", "held_out": "test", "metric": "zero_shot/top1",
        "seconds": 150, "image_size": 32, "text_width": 64, "vocabulary": 400,
    },
    "flickr8k": {
        "stage": "ingest", "train": "train.csv", "held_out": "val.csv",
        "metric": "retrieval/text_to_image_r10",
        "seconds": 600, "image_size": 32, "text_width": 128, "vocabulary": 2048,
    },
}  # fmt: skip
BUDGET_SHARES = (1 / 6, 1 / 4, 1 / 3, 1 / 2)
TRIAL_SECONDS = 12


def recipes() -> dict[str, str]:
    precision = "amp_bf16" if has_fast_bfloat16(torch.device("cpu")) else "fp32"
    adamw = "--lr 1.5e-3 --batch-size 128 --opt-kwargs fused=True"
    muon = "--opt timm/muon --batch-size 256 --opt-kwargs ns_steps=3 momentum=0.85"
    return {
        "AdamW, fp32": f"{adamw} --precision fp32",
        f"AdamW, {precision}": f"{adamw} --precision {precision}",
        "Muon, 0.004": f"{muon} --lr 4e-3 --precision {precision}",
        "Muon, 0.012": f"{muon} --lr 12e-3 --precision {precision}",
    }


def peer_model(task: dict[str, Any]) -> dict[str, Any]:
    """The best found for it: a convolutional LeViT stem, few queries and a small vocabulary."""
    text = {
        "width": task["text_width"],
        "heads": 2,
        "layers": 1,
        "vocab_size": 0,
        "context_length": 40,
    }
    stem = {
        "stem_type": "s8",
        "embed_dim": [128],
        "depth": [1],
        "num_heads": [4],
        "img_size": task["image_size"],
    }
    vision = {
        "timm_model_name": "levit_128s",
        "timm_model_kwargs": stem,
        "timm_pool": "",
        "timm_proj": "none",
    }
    vision |= {"image_size": task["image_size"], "attn_pooler_queries": 4, "attn_pooler_heads": 2}
    changes = {"embed_dim": task["text_width"], "vision_cfg": vision, "text_cfg": text}
    return {
        "model": "coca2_ViT-B-32",
        "changes": changes | {"multimodal_cfg": text | {"attn_pooler_heads": 2}},
    }


def peers_best(python: str, task: dict[str, Any], file: Path, chosen: str | None) -> float:
    """Its recipe is picked by short trials, and its score is the best of ten along the run."""
    for step in ("data", "held_out"):
        pipeline.export(file, step, file.parent / step)
    request = peer_model(task) | {key: task[key] for key in ("image_size", "vocabulary")}
    request |= {
        "measure": "quality",
        "shards": file.parent / "data",
        "held_out": file.parent / "held_out",
    }
    if task["stage"] == "labels":
        classes = {row.classes[0] for row in pipeline.dataset(file, "held_out").rows()}
        request["prompts"] = {
            name: [fill(prompt, [name]) for prompt in DEFAULT_PROMPTS] for name in classes
        }

    def score(recipe: str, seconds: float, looks: int) -> float:
        flags = f"--device cpu --wd 0.2 {recipes()[recipe]}"
        scores = ask_open_clip(python, flags=flags, seconds=seconds, looks=looks, **request)
        print(f"open_clip, {recipe}, {seconds} s:", *(f"{each:.3f}" for each in scores), flush=True)
        return float(max(scores))

    chosen = chosen or max(recipes(), key=lambda recipe: score(recipe, TRIAL_SECONDS, 1))
    return score(chosen, task["seconds"], 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument(
        "--peer", required=True, help="the Python of an environment with open_clip_torch[training]"
    )
    parser.add_argument("--recipe", choices=recipes(), help="the peer's, in place of the trials")
    options = parser.parse_args()
    task, data = TASKS[options.task], data_folder() / options.task
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "p.yaml")
        file.write_text(
            PIPELINE.format_map(task | {key: data / task[key] for key in ("train", "held_out")})
        )
        for step in ("data", "held_out"):
            timed([SHARDMILL, "run", file, "--until", step])
        target = peers_best(options.peer, task, file, options.recipe)
        for share in BUDGET_SHARES:
            seconds = share * task["seconds"]
            run = timed(
                [SHARDMILL, "run", file, "--set", f"model.minutes={seconds / 60}", "--json"]
            )
            reached = json.loads(run.output)["steps"]["scores"]["metrics"][task["metric"]]
            print(
                f"ours, {seconds:.0f} s of training, {run.seconds:.0f} s in all: {reached:.3f}",
                flush=True,
            )
            if reached >= target:
                print(
                    f"{1 / share:.1f}x sooner in training time, "
                    f"{task['seconds'] / run.seconds:.1f}x with our start-up and scoring counted"
                )
                break


if __name__ == "__main__":
    main()
