"""Drives open_clip through its own parser, factory, optimiser, loader and training step.

It runs in the peer's environment, takes one JSON request as its argument and prints one JSON reply.
"""

import io
import json
import math
import sys
import tarfile
import tempfile
import time
from itertools import chain, islice
from pathlib import Path

import numpy as np
import open_clip
import tokenizers
import torch
from open_clip_train.data import get_data
from open_clip_train.optim import OptimizerCfg, create_optimizer
from open_clip_train.params import parse_args
from open_clip_train.precision import get_autocast
from open_clip_train.train import _train_step_eager
from PIL import Image
from transformers import PreTrainedTokenizerFast

PAD, START, END = "<pad>", "<s>", "</s>"


def read_shards(folder):
    """Each sample's JPEG and JSON."""
    for path in sorted(Path(folder).glob("*.tar")):
        with tarfile.open(path) as tar:
            members = iter([tar.extractfile(member).read() for member in tar])
        for image, fields, text in zip(members, members, members, strict=True):
            yield image, {"captions": [text.decode()]} | json.loads(fields)


def with_trained_vocabulary(config, folder, captions, size):
    """Gives the peer unpadded batches, which need a tokenizer with a padding id of its own."""
    bpe = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True, lowercase=True)
    bpe.train_from_iterator(captions, size, show_progress=False, special_tokens=[PAD, START, END])
    marks = tokenizers.processors.TemplateProcessing(
        f"{START} $A {END}", special_tokens=[(START, 1), (END, 2)]
    )
    bpe.post_processor = marks
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, pad_token=PAD, bos_token=START, eos_token=END
    )
    wrapped.save_pretrained(folder)
    config["text_cfg"] |= {
        "hf_tokenizer_name": folder,
        "variable_text": True,
        "pad_id": 0,
        "bos_id": 1,
        "eos_id": 2,
    }
    for part in ("text_cfg", "multimodal_cfg"):
        config[part]["vocab_size"] = config[part]["vocab_size"] or bpe.get_vocab_size()


class Peer:
    def __init__(self, request, folder):
        config = open_clip.get_model_config(request["model"])
        for part, changes in request.get("changes", {}).items():
            config[part] = config[part] | changes if isinstance(changes, dict) else changes
        if request.get("vocabulary"):
            samples = islice(read_shards(request["shards"]), 50_000)
            captions = [text for _, fields in samples for text in fields["captions"]]
            with_trained_vocabulary(config, folder, captions, request["vocabulary"])
        Path(folder, "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
        last = len(list(Path(request["shards"]).glob("*.tar"))) - 1
        shards = f"{request['shards']}/{{00000..{last:05}}}.tar"
        usual = "--dataset-type webdataset --train-num-samples 9999999 --beta2 0.98 --eps 1e-6"
        usual += " --beta1 0.9"
        self.args = args = parse_args(
            [
                "--model",
                f"local-dir:{folder}",
                "--train-data",
                shards,
                *usual.split(),
                *request["flags"].split(),
            ]
        )
        args.distributed, args.distill, args.rank, args.world_size = False, False, 0, 1
        torch.manual_seed(0)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
        self.model, *self.transforms = open_clip.create_model_and_transforms(
            args.model, precision=args.precision, device=args.device, output_dict=True
        )
        self.model.to(memory_format=torch.channels_last)
        self.tokenizer = open_clip.get_tokenizer(args.model)
        self.task = open_clip.create_task(args, model=self.model)
        if args.torchcompile:
            self.task.compile(target=args.torchcompile_strategy)
        options = OptimizerCfg(
            opt=args.opt, lr=args.lr, weight_decay=args.wd, beta1=args.beta1, beta2=args.beta2,
            eps=args.eps, momentum=args.momentum, opt_kwargs=args.opt_kwargs or {},
        )  # fmt: skip
        self.optimizer = create_optimizer(
            self.task.trainable_module, options, device=torch.device(args.device)
        )
        self.autocast = get_autocast(args.precision, device_type=args.device)

    def batches(self):
        traits = open_clip.get_model_traits(self.model)
        data = get_data(self.args, self.transforms, tokenizer=self.tokenizer, model_traits=traits)
        return iter(data["train"].dataloader)

    def step(self, batch):
        batch = self.task.prepare_batch(
            batch, device=torch.device(self.args.device), input_dtype=None
        )
        _train_step_eager(self.task, batch, None, self.optimizer, None, self.autocast, self.args)

    def tokens(self, texts):
        return torch.nn.utils.rnn.pad_sequence(
            list(self.tokenizer(texts, pad=False)), batch_first=True
        )


def rate(peer, request, work, batches):
    """Samples a second, after the warm-up steps."""
    for batch in islice(batches, request["warm_up"]):
        work(batch)
    wait = torch.cuda.synchronize if peer.args.device == "cuda" else lambda: None
    wait()
    started = time.monotonic()
    for batch in islice(batches, request["steps"]):
        work(batch)
    wait()
    return request["steps"] * peer.args.batch_size / (time.monotonic() - started)


def throughput(peer, request):
    peer.task.train()
    batches = peer.batches()
    if request["measure"] == "step":
        batches = iter(list(islice(batches, request["warm_up"] + request["steps"])))
    return rate(
        peer,
        request,
        (lambda batch: None) if request["measure"] == "loader" else peer.step,
        batches,
    )


def in_memory(folder, side):
    images, fields = zip(*read_shards(folder), strict=True)
    resized = [
        Image.open(io.BytesIO(data)).resize((side, side), Image.Resampling.BICUBIC)
        for data in images
    ]
    return torch.from_numpy(np.stack(resized)), fields


def normalised(images_BHWC):
    return (images_BHWC.permute(0, 3, 1, 2).float() - 128) / 64


@torch.no_grad()
def score(peer, request, images, fields):
    peer.task.eval()
    seen = torch.cat([peer.model.encode_image(normalised(part)) for part in images.split(250)])
    if "prompts" in request:
        classes = sorted({each["classes"][0] for each in fields})
        texts = [prompt for name in classes for prompt in request["prompts"][name]]
        means = torch.cat([peer.model.encode_text(peer.tokens([text])) for text in texts])
        means = torch.nn.functional.normalize(means.unflatten(0, (len(classes), -1)).mean(1))
        guesses = (seen @ means.T).argmax(1).tolist()
        return float(
            np.mean(
                [classes[n] == each["classes"][0] for n, each in zip(guesses, fields, strict=True)]
            )
        )
    owners, texts = zip(
        *((n, text) for n, each in enumerate(fields) for text in each["captions"]), strict=True
    )
    read = torch.cat(
        [
            peer.model.encode_text(peer.tokens(list(texts[n : n + 128])))
            for n in range(0, len(texts), 128)
        ]
    )
    return (
        ((read @ seen.T).topk(10).indices == torch.tensor(owners)[:, None])
        .any(1)
        .float()
        .mean()
        .item()
    )


def quality(peer, request):
    """Scores along one run. It trains on pixels in memory; loading and scoring are not timed."""
    size, rng, args = request["image_size"], np.random.default_rng(0), peer.args
    slack = size // 16 * 2
    images, fields = in_memory(request["shards"], size + slack)
    held_out, held_out_fields = in_memory(request["held_out"], size + slack)
    held_out = held_out[:, slack // 2 : slack // 2 + size, slack // 2 : slack // 2 + size]
    every = list(dict.fromkeys(text for each in fields for text in each["captions"]))
    tokens = dict(zip(every, peer.tokenizer(every, pad=False), strict=True))
    epochs = (rng.permutation(len(images)) for _ in iter(int, 1))
    order, spent, scores = chain.from_iterable(epochs), 0.0, []
    while (done := spent / request["seconds"]) < 1:
        started = time.monotonic()
        for group in peer.optimizer.param_groups:
            group["lr"] = args.lr * min(
                (done + 0.001) / 0.1, 0.5 + 0.5 * math.cos(math.pi * max(0, done - 0.1) / 0.9)
            )
        rows = list(islice(order, args.batch_size))
        corners = rng.integers(0, slack + 1, (len(rows), 2)).tolist()
        views = torch.stack(
            [images[n, y : y + size, x : x + size] for n, (y, x) in zip(rows, corners, strict=True)]
        )
        views[::2] = views[::2].flip(2)
        captions = [fields[n]["captions"] for n in rows]
        texts = [
            tokens[choices[draw % len(choices)]]
            for choices, draw in zip(captions, rng.integers(60, size=len(rows)), strict=True)
        ]
        padded = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        peer.task.train()
        peer.step({"image": normalised(views), "text": padded, "text_valid": padded != 0})
        spent += time.monotonic() - started
        if spent >= request["seconds"] * (len(scores) + 1) / request["looks"]:
            scores.append(score(peer, request, held_out, held_out_fields))
    return scores


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        result = (quality if asked["measure"] == "quality" else throughput)(
            Peer(asked, scratch), asked
        )
    print(json.dumps(result))
