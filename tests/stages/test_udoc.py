import json
import math
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import yaml
from torch.testing import assert_close

import pipeline
from cluster.storage import read
from stages.models.method import Regions, Samples
from stages.models.sentences import SentenceEncoder
from stages.models.udoc.method import Udoc, alignment
from stages.models.udoc.quantiser import Quantiser, share_in_use, usage_term
from stages.models.udoc.regions import BOX, REGION, collate
from stages.pretrain.pages import RegionTable
from stages.shards.pages import layout_of
from tests.documents import scan
from tests.helpers import encoded
from tests.models import BERT, CPU, TEXTS, TOKENIZER, pages, small_udoc, udoc_gradients

ALL = tuple(Udoc.loss_weights)


def masking(batch, stream, token):
    masked = torch.zeros(2, len(batch.kinds_T), dtype=torch.bool)
    masked[stream, token] = True
    return masked


def test_a_masked_sentence_cannot_be_seen():
    model, batch = small_udoc(), pages(6, 9)
    changed = batch._replace(texts_TD=batch.texts_TD.index_fill(0, torch.tensor(3), 5))
    masked, open_ = masking(batch, 0, 3), masking(batch, 0, 4)
    assert_close(model.encode(batch, masked), model.encode(changed, masked), rtol=0, atol=0)
    assert not torch.equal(model.encode(batch, open_)[1], model.encode(changed, open_)[1])


def test_a_masked_look_leaks_through_no_neighbour_nor_the_whole_page():
    model, batch = small_udoc(), pages(6)
    x0, y0, x1, y1 = (batch.boxes_T4[3] * 64).int().tolist()
    changed = batch._replace(pixels=batch.pixels.clone())
    changed.pixels[0, y0:y1, x0:x1] = 0
    masked, open_ = masking(batch, 1, 3), masking(batch, 0, 3)
    assert_close(model.encode(batch, masked), model.encode(changed, masked), rtol=0, atol=0)
    assert not torch.equal(model.encode(batch, open_)[0], model.encode(changed, open_)[0])


def test_padding_affects_neither_outputs_nor_losses():
    model, alone, padded = small_udoc(), pages(30), pages(30, 61, 0)
    assert len(padded.kinds_T) > 30 + 61 + 6  # There are fillers too.
    states = [model.encode(batch, masking(batch, 0, 2)) for batch in (alone, padded)]
    assert_close(*([stream[:32] for stream in own] for own in states), atol=1e-4, rtol=1e-4)
    first, second = (model(batch, ALL) for batch in (alone, padded))
    assert all(rows[0].ne(0).all() for rows in first.values())
    assert_close(first, {name: rows[:1] for name, rows in second.items()}, atol=1e-3, rtol=1e-3)
    assert not any(rows[2].any() for rows in second.values())


def test_a_batch_in_parts_has_the_same_gradients():
    whole, figures = udoc_gradients([pages(30, 20, 40, 9)])
    parts, _ = udoc_gradients([pages(30), pages(20, 40, 9, first=1)])
    assert_close(whole, parts, atol=1e-4, rtol=1e-3)
    assert 0 < figures["codebook_use"] < 1


def test_code_choices_are_one_hot_yet_pass_gradients():
    quantiser = Quantiser(12, 8, codebooks=2, entries=5)
    quantised = quantiser(torch.randn(7, 12), torch.linspace(0, 1, 70).view(7, 10), temperature=2)
    assert torch.equal(quantised.choices_TCE.sort(2).values, torch.eye(5)[4].expand(7, 2, 5))
    quantised.vectors_TD.square().sum().backward()
    assert quantiser.choose.weight.grad.ne(0).all()


def test_the_usage_term_is_least_at_even_usage():
    even = torch.full((2, 320), 1 / 320)
    assert usage_term(even).item() == pytest.approx(-0.1 * math.log(320) / 320)
    assert all(
        usage_term((n * torch.randn(2, 320)).softmax(1)) > usage_term(even) for n in (0.1, 9)
    )
    assert (share_in_use(even), share_in_use(torch.eye(2, 4))) == pytest.approx((1, 0.25), abs=1e-4)


def test_alignment_is_zero_when_the_similarities_agree():
    sentences, counts = torch.randn(2, 5, 8), torch.tensor([5, 5])
    rotated = 3 * sentences @ torch.linalg.qr(torch.randn(8, 8)).Q
    assert alignment(sentences, rotated, counts)[:, 0].max() < 1e-10
    assert alignment(sentences, torch.randn(2, 5, 8), counts)[:, 0].min() > 1e-3


def test_gates_vary_with_the_input():
    model, batch, gates = small_udoc(), pages(9), []
    model.encoder.layers[0].gate.register_forward_hook(lambda _, __, output: gates.append(output))
    model.encode(batch, masking(batch, 0, 0))
    assert gates[0][batch.kinds_T == REGION].std(0).min() > 0.01


def test_the_gumbel_temperature_falls_from_2_to_a_half():
    model, seen = small_udoc(), []
    model.quantiser.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[2]))
    for done in (0, 1):
        model.set_progress(done)
        model(pages(3), ["regions"])
    assert seen == [2, 0.5]


def test_the_published_size_has_a_resnet_50_and_runs():
    model = small_udoc("base", layers=1)
    assert sum(weight.numel() for weight in model.looks.parameters()) == 23_508_032
    assert all(rows.isfinite().all() for rows in model(pages(4), ALL).values())


def test_a_long_page_gives_a_stretch_of_its_regions():
    regions = [Regions(np.arange(100.0)[:, None].repeat(BOX + 1, 1), range(100))]
    batch = collate(64, Samples(None, [], None, [], torch.tensor([7]), regions))
    assert batch.targets_T[batch.kinds_T == REGION].tolist() == list(range(7, 71))
    assert batch.texts_TD[batch.kinds_T == REGION, 0].tolist() == list(range(7, 71))


def test_a_sentences_vector_does_not_depend_on_its_company():
    encoder = SentenceEncoder({"config": BERT}, TOKENIZER)
    together = encoder.embed([*TEXTS, "", "cat " * 900])
    assert_close(together[:10], torch.cat([encoder.embed([text]) for text in TEXTS]))
    assert (together.isfinite().all(), len(encoder.embed([]))) == (True, 0)


def write_forms(project, folder, count, seed):
    """Invoices have their fields at the top, and memos at the bottom."""
    rng = random.Random(seed)
    for number in range(count):
        kind, top = (("invoice", 10), ("memo", 130))[number % 2]
        form = [
            {"text": text, "box": [left, y, left + 60, y + 14], "label": label}
            for y in range(top + rng.randrange(9), top + 100, 20)
            for text, left, label in (
                (rng.choice(TEXTS) + ":", 10, "question"),
                (str(rng.randrange(999)), 90, "answer"),
                ("x", 180, "other"),
            )
        ]
        project.write(f"{folder}/{kind}/{number}.png", encoded(scan([], (256, 256)), "PNG"))
        project.write(f"{folder}/{kind}/{number}.json", json.dumps({"form": form}))
    return {"stage": "ocr", "source": folder, "annotations": folder}


def test_region_vectors_follow_their_pages_when_another_split_grows(project, monkeypatch):
    monkeypatch.setattr("stages.ocr.build.PAGES_PER_PART", 3)
    encoder = SentenceEncoder({"config": BERT}, TOKENIZER)
    for count in (8, 9, 10, 11):
        project.define(
            data=write_forms(project, "forms", count, 0) | {"splits": {"a": 0.5, "b": 0.5}}
        )
        project.run()
        for dataset in (project.dataset(split="a"), project.dataset(split="b")):
            table = RegionTable(dataset, encoder, CPU, lambda event: None)
            for number, row in enumerate(dataset.rows()):
                boxes = [region["box"] for region in layout_of(row.layout)["regions"]]
                assert (256 * table.values(read(table.span(number)))[:, :BOX]).tolist() == boxes


def test_pages_to_a_model_and_its_fine_tuned_scores(project):
    bert = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**BERT))
    bert.save_pretrained(project.folder / "bert")
    project.write("bert/tokenizer.json", TOKENIZER.description)
    tasks = ["entity_labelling", "document_classification"]
    tuning = {"stage": "evaluate", "train": "train", "from": "test", "tasks": tasks, "epochs": 25}
    project.define(
        train=write_forms(project, "train", 8, 0),
        test=write_forms(project, "test", 4, 1),
        model={"stage": "pretrain", "method": "udoc", "from": "train", "validation": "test"}
        | {"sentence_encoder": f"hf:{project.folder}/bert", "max_steps": 30, "image_size": 64},
        scores=tuning | {"model": "model", "without_pretraining": True},
    )
    steps = project.run().steps
    client = project.mlflow().client
    losses = client.get_metric_history(steps["model"].run_id, "val/loss/sentences")
    assert losses[-1].value < losses[0].value
    assert 0 < client.get_run(steps["model"].run_id).data.metrics["codebook_use"] <= 1
    for name in ("entity_labelling/f1", "document_classification/top1"):
        scores = steps["scores"].metrics
        assert (scores[name], scores[f"{name}_without_pretraining"]) == (1, 1)
    assert len(list(project.root.glob("sentences/*/*"))) == 2  # Once for each dataset.
    assert "model.safetensors" in pipeline.export(project.file, "model", project.folder / "out")

    page = project.dataset("test").first_rows(1)[0]
    asked = {"stage": "predict", "model": "scores", "from": "test"}
    project.run(
        overrides={"steps": yaml.safe_load(project.file.read_text())["steps"] | {"read": asked}}
    )
    (table,) = project.root.rglob("predictions-*.parquet")
    (row,) = (row for row in pq.read_table(table).to_pylist() if row["key"] == page.key)
    assert row["label"] == page.classes[0]
    assert [own["label"] for own in row["regions"]] == [
        own["label"] for own in layout_of(page.layout)["regions"]
    ]

    steps = yaml.safe_load(project.file.read_text())["steps"] | {
        "again": tuning | {"model": "scores"}
    }
    assert (
        project.run(overrides={"steps": steps}).steps["again"].metrics["entity_labelling/f1"] == 1
    )

    letter = encoded(scan(["Invoice number:"], (400, 200)), "PDF")
    answers = pipeline.predict("scores", [letter, b"%PDF-junk"], file=project.file)
    assert (answers[0].page, answers[0].regions[0]["text"]) == (1, "Invoice number:")
    assert answers[0].label in ("invoice", "memo")
    assert answers[1].error.startswith("broken_pdf")
    with pytest.raises(pipeline.SettingsError, match="step that fine-tunes it"):
        pipeline.predict("model", [letter], file=project.file)
