import pytest
import torch
import torch.multiprocessing
from torch.testing import assert_close

from cluster.errors import Failure
from cluster.worker import Worker
from stages.pretrain.layout import lay_out
from stages.pretrain.loop import Loop, Position, Schedule
from stages.pretrain.sharding import whole
from stages.pretrain.team import join_team
from tests.models import CPU, VIT, samples, small_coca, trainer_and_batches

CASES = {
    "conv": ({}, 100, "ddp"),
    "vit": (VIT, 100, "ddp"),
    "conv, accumulated": ({}, 1, "ddp"),
    "conv, sharded": ({}, 100, "fsdp"),
    "vit, sharded and accumulated": (VIT, 1, "fsdp"),
}


def outcome(tower, limit, sharding="ddp", team=CPU, recompute=False):
    """All that comes of an uneven batch with a masked sample: in one step, and across a resume."""

    def prepared():
        model = small_coca(**tower).double()
        lay_out(model, team, Schedule(1, 0), sharding, recompute)
        return trainer_and_batches(model, samples(invalid=[3]), team, limit, dtype=torch.float64)

    trainer, batches = prepared()
    found = trainer.find_gradients(batches)
    found |= {name: whole(p.grad).clone() for name, p in trainer.model.named_parameters()}
    trainer.model.zero_grad()
    trainer.step(batches, 0.01)
    state = [trainer.state()]
    if team.size > 1:
        torch.distributed.broadcast_object_list(state)
    trainer, batches = prepared()
    trainer.restore(state[0])
    found["second step"] = trainer.step(batches, 0.01)
    found["measured"] = trainer.measure(batches, trainer._gather)
    with trainer.evaluating():
        found["embedded"] = trainer.model.embed_texts(["a cat"])
    return found | {"weights": trainer.weights()}


@pytest.mark.parametrize("tower", [{}, VIT], ids=["conv", "vit"])
def test_accumulation_and_recomputation_give_the_same_results(tower):
    assert_close(outcome(tower, limit=1, recompute=True), outcome(tower, limit=100))


def work(rank, workers, folder):
    worker = Worker(print, 1, None, rank, workers, f"file://{folder}/meeting")
    with join_team(worker) as team:
        outcomes = {name: outcome(*case, team) for name, case in CASES.items()}
        torch.save(outcomes, f"{folder}/{rank}")


@pytest.mark.parametrize("workers", [2, 3])
def test_several_workers_give_the_same_results_with_ddp_and_fsdp(tmp_path, workers, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(work, (workers, tmp_path), workers)
    expected = {name: outcome(tower, 100) for name, (tower, *_) in CASES.items()}
    assert_close(torch.load(tmp_path / "0"), expected)


def test_a_loss_with_no_weight_is_not_computed():
    model = small_coca()
    trainer, batches = trainer_and_batches(
        model, samples(), weights={"contrastive": 1, "caption": 0}
    )
    before = model.head.clone()
    assert set(trainer.step(batches, 0.01)) == {"loss", "loss/contrastive", "gradient_norm"}
    assert torch.equal(model.head, before)


def test_a_batch_with_no_valid_sample_is_harmless():
    trainer, batches = trainer_and_batches(small_coca(), samples(invalid=range(10)))
    assert [value.item() for value in trainer.step(batches, 0.01).values()] == [0] * 4


def test_a_loss_that_is_not_finite_stops_training_before_it_is_saved():
    model, saved = small_coca(), []
    trainer, batches = trainer_and_batches(model, samples())

    def poisoned_at_step_five():
        yield from [batches] * 4
        model.head.data[0] = torch.nan
        yield from [batches] * 10

    loop = Loop(
        trainer,
        Schedule(0.01, 0, steps=10),
        10,
        lambda _: None,
        lambda at: saved.append(at.step),
        lambda _: False,
        2,
    )
    with pytest.raises(Failure, match="not finite at step 5"):
        loop.run(poisoned_at_step_five(), Position())
    assert saved == [2, 4]


def test_the_rate_warms_up_holds_and_declines():
    rates = [Schedule(1, 0.1, steps=100).rate(Position(step)) for step in range(100)]
    assert rates[:10] == pytest.approx([n / 10 for n in range(1, 11)])
    assert rates[10:30] == [1] * 20
    assert 0 < rates[-1] < 0.02
    assert Schedule(1, 4, seconds=60).rate(Position(1, 1.0)) == 0.5
