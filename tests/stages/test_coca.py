import math
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from stages.models import METHODS, layers
from stages.models.coca import Coca
from stages.models.files import load_model, model_files
from stages.models.layers import CrossAttention, attend
from stages.models.method import Samples
from stages.models.objectives import LOGITS_PER_CHUNK, contrastive_loss, token_loss
from stages.models.packing import Packing
from stages.models.texts import pack_texts, pack_tokens
from stages.models.tokenizer import Tokenizer
from tests.models import BOTH, TEXTS, VIT, samples, small_coca, trainer_and_batches

TOKENIZER = Tokenizer.train(TEXTS, 300)


@pytest.fixture(params=[{}, VIT], ids=["conv", "vit"])
def model(request):
    return small_coca(**request.param).eval()


def encode(model, batch, objectives=BOTH):
    return model(model.collator()(batch), objectives)


def alone(rows):
    return rows


def test_the_text_embedding_ignores_the_image_and_the_padding(model):
    first, second = encode(model, samples(seed=0)), encode(model, samples(seed=1))
    assert torch.equal(first["texts"], second["texts"])
    assert not torch.allclose(first["images"], second["images"])
    assert_close(first["texts"], torch.cat([model.embed_texts([text]) for text in TEXTS]))


def test_the_image_embedding_ignores_the_text(model):
    assert torch.equal(
        encode(model, samples())["images"], encode(model, samples(TEXTS[::-1]))["images"]
    )


def test_the_contrastive_loss_leaves_the_upper_decoder_alone(model):
    model.losses(encode(model, samples()), alone)["contrastive"].total.backward()
    learning = {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None}
    assert learning.isdisjoint({"multimodal", "head_norm", "head"})
    # The caption pooler learns from it because the poolers are in cascade.
    assert learning >= {"tower", "caption_pooler", "contrastive_pooler", "unimodal", "log_scale"}


def test_logits_ignore_later_tokens_and_cls(model):
    pooled = model.pool(samples().images[:1])

    def states(tokens):
        texts = pack_tokens(model.tokenizer, [tokens], [0])
        return model.decode(model.read(texts), texts, pooled)[: len(tokens) + 1]

    before = states([5, 6, 7, 8])
    assert_close(before[:3], states([5, 6, 9, 9, 9])[:3])
    assert not torch.allclose(before[3], states([5, 6, 9, 9, 9])[3])
    model.token_embedding.data[model.tokenizer.cls].normal_()
    assert_close(before, states([5, 6, 7, 8]))


def test_a_batch_costs_what_its_captions_cost_one_by_one(model):
    whole = samples(TEXTS * 7)
    singles = [
        encode(model, Samples(*(f[n : n + 1] for f in whole[:3]), [1], None)) for n in range(70)
    ]
    together = encode(model, whole)
    assert not model.collator()(whole).texts.real_U.all(), "The batch should have fillers."
    for name in ("caption", "tokens"):
        assert_close(together[name], sum(single[name] for single in singles))


def test_identical_embeddings_give_two_ln_n():
    same = F.normalize(torch.ones(8, 4))
    total, terms = contrastive_loss(same / 0.07, same, torch.ones(8), alone)
    assert (total / terms).item() == pytest.approx(2 * math.log(8))


def test_the_contrastive_loss_is_the_papers_and_skips_masked_samples():
    images, texts = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    total, terms = contrastive_loss(images, texts, torch.tensor([1.0] * 5 + [0]), alone)
    scores, own = images[:5] @ texts[:5].T, torch.arange(5)
    assert_close(total / terms, F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own))


def test_the_chunked_token_loss_matches_cross_entropy(monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 1)
    torch.manual_seed(0)
    states, head = (torch.randn(n, 8, dtype=torch.float64, requires_grad=True) for n in (600, 20))
    targets, counted = torch.randint(20, (600,)), torch.rand(600).round()
    ours = 3 * token_loss(states, head, targets, counted)
    plain = 3 * (F.cross_entropy(states @ head.T, targets, reduction="none") * counted).sum()
    assert_close(ours, plain)
    assert_close(
        torch.autograd.grad(ours, (states, head)), torch.autograd.grad(plain, (states, head))
    )


def test_absorbed_cross_attention_is_the_same_function(monkeypatch):
    torch.manual_seed(0)
    layer, packing = CrossAttention(12, 3, gain=1).double(), Packing.of(np.array([3, 5]))
    layer.kv.bias.data.normal_()
    tokens, memory = torch.randn(8, 12).double(), torch.randn(2, 9, 12).double()

    def outcome(threshold):
        monkeypatch.setattr(layers, "ABSORBED_COST_SHARE", threshold)
        result = layer(tokens, packing, memory)
        return result, torch.autograd.grad(result.square().sum(), list(layer.parameters()))

    assert_close(outcome(math.inf), outcome(0))


def test_another_resolution_stretches_the_positions_and_keeps_the_rest(model):
    larger = model.resized(64).eval()
    assert len(larger.tower.positions) == 4 * len(model.tower.positions)
    assert_close(larger.tower.positions.mean(0), model.tower.positions.mean(0), atol=0.02, rtol=0)
    assert torch.equal(larger.embed_texts(TEXTS), model.embed_texts(TEXTS))
    assert larger.embed_images(torch.zeros(1, 64, 64, 3, dtype=torch.uint8)).shape == (1, 24)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_agrees_across_precisions(causal):
    q, k, v = torch.randn(3, 2, 7, 12, generator=torch.Generator().manual_seed(0))
    lowered = attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), 3, causal)
    assert_close(lowered.float(), attend(q, k, v, 3, causal), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(("size", "millions"), [("base", 383), ("large", 787), ("full", 2100)])
def test_the_published_sizes(size, millions):
    with torch.device("meta"):
        model = Coca(Coca.sizes[size].config, TOKENIZER)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.05)
    assert (len(model.caption_pooler.queries), len(model.contrastive_pooler.queries)) == (256, 1)


def test_the_first_temperature_and_the_weights_are_the_papers(model):
    assert (-model.log_scale).exp().item() == pytest.approx(0.07)
    assert model.loss_weights == {"contrastive": 1, "caption": 2}


def test_the_table_of_methods_says_what_the_classes_say():
    for entry in METHODS.values():
        method = resolve_name(entry.implementation)
        assert (entry.sizes, entry.losses) == (tuple(method.sizes), tuple(method.loss_weights))


@given(st.text(st.characters(codec="utf-8", categories=["Lo", "Nd", "So", "Po"]), max_size=20))
def test_any_text_is_encoded_and_none_spells_a_mark(text):
    (tokens,) = TOKENIZER.encode([text], 1000)
    assert all(token < TOKENIZER.start for token in tokens)
    assert TOKENIZER.encode([TOKENIZER.decode(tokens)], 1000) == [tokens]


def test_a_long_caption_is_cut_to_the_context_and_still_ends():
    texts = pack_texts(TOKENIZER, 8, ["word " * 10_000, ""])
    assert texts.tokens_T[texts.cls_B].tolist() == [TOKENIZER.cls] * 2
    assert texts.cls_B.tolist() == [7, 9]
    assert texts.targets_U[6:8].tolist() == [TOKENIZER.end] * 2


def test_it_learns_each_images_own_caption_and_survives_saving():
    model, whole = small_coca(), samples()
    whole = whole._replace(groups=[10])
    trainer, _ = trainer_and_batches(model, whole)
    for step in range(150):
        trainer.step([model.collator()(whole)], 0.03 * (1 - step / 150))
    loaded = load_model(model_files("coca", model, model.state_dict()).__getitem__)
    with torch.no_grad():
        assert loaded.caption(whole.images) == TEXTS
        assert loaded.caption(whole.images[4:5]) == TEXTS[4:5]


@pytest.mark.parametrize("side", [33, 50, 100])
def test_any_image_size_works(model, side):
    assert (
        len(
            model.resized(side)
            .eval()
            .embed_images(torch.zeros(2, side, side, 3, dtype=torch.uint8))
        )
        == 2
    )
