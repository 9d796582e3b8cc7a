"""These need a GPU, and neither Ray nor MLflow: `pytest --noconftest tests/stages/test_gpu.py`."""

import io
from itertools import islice

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from benchmarks.throughput import dataset_of
from stages.pretrain.feeding import feed
from stages.pretrain.layout import lay_out
from stages.pretrain.loader import Loader
from stages.pretrain.loop import Schedule
from stages.pretrain.team import Team
from tests.models import TEXTS, VIT, pages, samples, small_coca, trainer_and_batches, udoc_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = Team(torch.device("cuda", 0))
TOWERS = pytest.mark.parametrize("tower", [{}, VIT | {"queries": 64}], ids=["conv", "vit"])


def gradients(model, **options):
    trainer, batches = trainer_and_batches(model, samples(invalid=[3]), **options)
    trainer.find_gradients(batches)
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])


@TOWERS
def test_gradients_match_the_cpus(tower):
    expected = gradients(small_coca(**tower).double())
    assert_close(gradients(small_coca(**tower).double(), team=GPU, limit=3), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_bfloat16_gradients_point_the_same_way(compiled):
    expected, model = gradients(small_coca(**VIT)), small_coca(**VIT)
    lay_out(model, GPU, Schedule(1, 0), recompute=compiled, compiled=compiled)
    assert (
        torch.cosine_similarity(gradients(model, team=GPU, dtype=torch.bfloat16), expected, 0)
        > 0.995
    )


@pytest.mark.parametrize(("dtype", "likeness"), [(torch.float32, 0.99), (torch.bfloat16, 0.8)])
def test_udocs_gradients_point_the_same_way(dtype, likeness):
    """Rounding may change a few of its hard choices of codes."""
    expected, _ = udoc_gradients([pages(30, 20, 40, 9)])
    found, _ = udoc_gradients([pages(30, 20, 40, 9)], GPU, dtype)
    assert torch.cosine_similarity(found, expected, 0) > likeness


@TOWERS
def test_it_learns_across_a_checkpoint(tower):
    whole, state = samples()._replace(groups=[10]), None
    for start in (0, 100):
        trainer, _ = trainer_and_batches(small_coca(**tower), whole, GPU, dtype=torch.bfloat16)
        if state:
            trainer.restore(state)
        for step in range(start, start + 100):
            trainer.step([trainer.model.collator()(whole)], 0.03 * (1 - step / 200))
        state = trainer.state()
    with trainer.evaluating():
        assert trainer.model.caption(whole.pixels.cuda()) == TEXTS


@pytest.fixture
def dataset(tmp_path):
    def jpeg(pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels[::8, ::8].numpy()).resize((60, 48)).save(
            buffer, "JPEG", subsampling=0
        )
        return buffer.getvalue()

    return dataset_of(tmp_path, zip(TEXTS, map(jpeg, samples().pixels), strict=True))


@pytest.mark.parametrize(
    ("cpus", "gpu_decode", "tolerance"), [(1, False, 0), (4, False, 0), (1, True, 2)]
)
def test_the_device_is_fed_the_loaders_batches(dataset, cpus, gpu_decode, tolerance):
    loader = Loader([(dataset, 1)], batch_size=8, image_size=32, flip=True, cache_bytes=1 << 20)
    fed = feed(loader, lambda batch: batch, 5, GPU.device, cpus, gpu_decode)
    for step, (batch,) in enumerate(islice(fed, 20), 5):
        (expected,) = loader[step]
        assert batch.pixels.is_cuda == (cpus > 1 or gpu_decode)
        assert list(batch.captions) == expected.captions
        assert (batch.images.cpu().float() - expected.images).abs().mean() <= tolerance
