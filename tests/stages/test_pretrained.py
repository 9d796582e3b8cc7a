"""Borrowed weights. The models are tiny and random, saved in the hub's layout."""

import json

import pytest
import safetensors.torch
import timm
import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.testing import assert_close

import pipeline
from cluster.errors import Failure
from stages.errors import SettingsError
from stages.models.clip import Clip
from stages.models.coca import Coca
from stages.models.files import load_model, model_files
from stages.models.pretrained import PretrainedTower, fetch_backbone
from tests.helpers import COLOURS, picture
from tests.models import TEXTS, samples, small_coca, trainer_and_batches

SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = SHAPE | {"image_size": 32, "patch_size": 8}
TEXT = SHAPE | {
    "vocab_size": 40,
    "max_position_embeddings": 12,
    "bos_token_id": 0,
    "eos_token_id": 3,
    "pad_token_id": 1,
}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
CONFIGS = {
    "dinov2": lambda: transformers.Dinov2Config(**VISION),
    "vit": lambda: transformers.ViTConfig(**VISION),
    "resnet": lambda: transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1]),
    "clip": lambda: transformers.CLIPConfig(
        text_config=TEXT, vision_config=VISION, projection_dim=8
    ),
    "siglip": lambda: transformers.SiglipConfig(text_config=TEXT, vision_config=VISION),
}


def published(kind, folder):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(CONFIGS[kind]()).eval()
    model.save_pretrained(folder)
    preprocessing = {"image_mean": MEAN, "image_std": STD, "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    words = [
        "<s>",
        "<pad>",
        "?",
        "</s>",
        *COLOURS,
        *sorted(set(" ".join(TEXTS).split()) - set(COLOURS)),
    ]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 3)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, tokenizer


def as_the_hub_feeds_it(images):
    return ((images / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_hugging_face_tower_keeps_its_weights_and_preprocessing(kind, tmp_path):
    original, _ = published(kind, tmp_path)
    small, images = small_coca(), samples().images
    model = Coca.with_tower(small.config, small.tokenizer, f"hf:{tmp_path}", None).train()
    expected = getattr(original, "vision_model", original)(
        as_the_hub_feeds_it(images)
    ).last_hidden_state
    expected = expected.flatten(2).mT if kind == "resnet" else expected
    assert_close(
        model.tower(images, ()),
        torch.layer_norm(expected, expected.shape[-1:]),
        atol=1e-4,
        rtol=1e-4,
    )

    loaded = load_model(model_files("coca", model, model.state_dict()).__getitem__)
    assert_close(loaded.embed_images(images), model.eval().embed_images(images))
    assert loaded.resized(48).tower.tokens > model.tower.tokens


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_timm_towers(name, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained=False, **rest: create(name, **rest)
    )
    described, weights = fetch_backbone(f"timm:{name}")
    tower = PretrainedTower(described, 64)
    tower.backbone.load_state_dict(weights)
    assert tower(torch.zeros(2, 64, 64, 4, dtype=torch.uint8), ()).shape == (
        2,
        tower.tokens,
        tower.width,
    )
    assert tower.tokens in (4, 17)


def test_a_model_that_cannot_be_had_is_named(tmp_path):
    with pytest.raises(Failure, match="Cannot load hf:"):
        fetch_backbone(f"hf:{tmp_path}")
    published("vit", tmp_path)
    with pytest.raises(Failure, match="is a vit model; name a CLIP or SigLIP one"):
        Clip.from_hub(str(tmp_path))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_clip_has_the_loss_that_transformers_gives(kind, tmp_path):
    original, tokenizer = published(kind, tmp_path)
    model, batch = Clip.from_hub(str(tmp_path)), samples()
    total, terms = model.losses(model(model.collator()(batch), ()), lambda rows: rows)[
        "contrastive"
    ]
    tokenizer.enable_padding(pad_id=1, length=12)
    ids = torch.tensor([encoding.ids for encoding in tokenizer.encode_batch(TEXTS)])
    theirs = original(
        input_ids=ids, pixel_values=as_the_hub_feeds_it(batch.images), return_loss=True
    ).loss
    directions = 2 if kind == "clip" else 1  # It averages them, where we add them.
    assert_close(total / terms, directions * theirs)


def test_the_noise_beside_a_frozen_tower_does_not_depend_on_the_micro_batches(tmp_path):
    published("dinov2", tmp_path)

    def losses(limit, seeds):
        small = small_coca()
        model = Coca.with_tower(small.config, small.tokenizer, f"hf:{tmp_path}", None)
        model.tower.requires_grad_(False)
        trainer, batches = trainer_and_batches(model, samples()._replace(seeds=seeds), limit=limit)
        return trainer.find_gradients(batches)

    assert_close(losses(1, torch.arange(10)), losses(100, torch.arange(10)))
    assert losses(100, torch.arange(10))["loss"] != losses(100, 50 + torch.arange(10))["loss"]


def define(project, **model):
    project.colours(each=12)
    project.define(
        data={"stage": "labels", "source": "photos"},
        model={"stage": "pretrain", "method": "coca", "from_": "data", "max_steps": 25} | model,
        scores={"stage": "evaluate", "model": "model", "from_": "data"},
    )


def weights_of(step):
    return safetensors.torch.load_file(f"{step.output}/model.safetensors")


def test_a_frozen_towers_features_are_computed_once(project):
    original, _ = published("dinov2", project.folder / "hub")
    define(project, image_tower=f"hf:{project.folder}/hub", flip=True)

    def tower_is_unchanged(result):
        assert result.steps["scores"].metrics["zero_shot/top1"] == 1
        weights = weights_of(result.steps["model"])
        return all(
            torch.equal(weights[f"tower.backbone.{n}"], x) for n, x in original.state_dict().items()
        )

    def features():
        return {path: path.stat().st_mtime_ns for path in project.root.glob("features/*/*")}

    assert tower_is_unchanged(project.run())
    assert len(first := features()) == 2
    assert tower_is_unchanged(project.run(overrides={"model.seed": 1}))
    assert not tower_is_unchanged(project.run(overrides={"model.freeze_tower": False}))
    assert features() == first

    steps = yaml_steps(project)
    steps["model"]["tower_lr"] = 1e-3
    steps["more"] = {
        "stage": "pretrain",
        "method": "coca",
        "from": "data",
        "init": "model",
        "max_steps": 2,
    }
    ran, name = project.run(overrides={"steps": steps}).steps, "tower.backbone.layernorm.weight"
    assert not torch.equal(weights_of(ran["more"])[name], weights_of(ran["model"])[name])


def test_both_towers_of_a_clip_model_are_fine_tuned(project):
    original, _ = published("clip", project.folder / "hub")
    define(project, method="clip", init=f"hf:{project.folder}/hub", lr=0.005, max_steps=60)
    result = project.run()
    assert result.steps["scores"].metrics["zero_shot/top1"] == 1
    weights = weights_of(result.steps["model"])
    for name in ("text_projection.weight", "vision_model.embeddings.patch_embedding.weight"):
        assert not torch.equal(weights[f"towers.{name}"], original.state_dict()[name])


def test_init_from_a_step_at_another_resolution_or_from_the_registry(project):
    define(project)
    first = project.run().steps["model"]
    steps = {"stage": "pretrain", "method": "coca", "from": "data", "max_steps": 1, "lr": 1e-9}
    larger = project.run(
        overrides={
            "steps": yaml_steps(project) | {"more": steps | {"init": "model", "image_size": 64}}
        }
    )
    assert len(weights_of(larger.steps["more"])["tower.positions"]) == 64
    assert_close(weights_of(larger.steps["more"])["head"], weights_of(first)["head"])

    client = project.mlflow().client
    client.create_registered_model("colours")
    pipeline.export(project.file, "model", project.folder / "exported")
    version = client.create_model_version("colours", (project.folder / "exported").as_uri())
    client.set_registered_model_alias("colours", "champion", version.version)
    again = project.run(
        overrides={"model.init": "models:/colours@champion", "model.lr": 1e-9, "model.max_steps": 1}
    )
    assert_close(weights_of(again.steps["model"])["head"], weights_of(first)["head"])
    with pytest.raises(SettingsError, match="cannot get models:/colours@nobody"):
        project.run(overrides={"model.init": "models:/colours@nobody"})


def yaml_steps(project):
    return yaml.safe_load(project.file.read_text())["steps"]


def test_the_best_weights_by_validation_are_kept(project):
    define(project, max_steps=40)
    for number in range(6):  # Mislabelled, so that learning makes it worse.
        project.write(
            f"wrong/{('red', 'blue')[number % 2]}/{number}.png",
            picture(number, COLOURS[("blue", "red")[number % 2]]),
        )
    steps = {"steps": yaml_steps(project) | {"wrong": {"stage": "labels", "source": "wrong"}}}
    steps["model.validation"] = "wrong"
    best = project.run(overrides=steps, until="model").steps["model"]
    history = project.mlflow().client.get_metric_history(best.run_id, "val/loss")
    lowest = min(history, key=lambda point: point.value)
    assert {point.step for point in history} == set(range(4, 41, 4))
    assert best.metrics["best_step"] == lowest.step < 40
    (kept,) = project.root.glob(f"steps/*/checkpoints/best/{lowest.step:012}.safetensors")
    assert_close(weights_of(best), safetensors.torch.load_file(kept))
    assert (
        project.run(overrides=steps | {"model.keep": "last"}, until="model").steps["model"].digest
        != best.digest
    )
