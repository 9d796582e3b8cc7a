import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cluster.storage import Storage, unique_name
from stages.pretrain import order
from stages.pretrain.loader import Loader
from stages.pretrain.order import BatchOrder, SourceOrder
from stages.pretrain.shares import group_sizes, micro_batches, source_counts
from stages.shards import disk_cache
from stages.shards.dataset import Dataset
from stages.shards.disk_cache import DiskCache
from tests.helpers import COLOURS, wait_until


def lanes_from(patch, rows):
    patch.setattr(order, "PERMUTED_WHOLE", rows)
    patch.setattr(order, "BLOCK", 16)
    patch.setattr(order, "WINDOW", 32)


@given(st.integers(1, 3000), st.sampled_from([1, 6, 8, 64]), st.integers(0, 5))
def test_each_epoch_holds_every_row_once(rows, per_batch, epoch):
    with pytest.MonkeyPatch.context() as patch:
        lanes_from(patch, 500)
        drawn = SourceOrder(rows, per_batch, [0]).at(np.arange(rows) + epoch * rows)
    assert sorted(drawn) == list(range(rows))


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def drawn(seed, step):
        return BatchOrder([64], [64], seed).at(step, slice(None))[1].tolist()

    assert drawn(0, 3) == drawn(0, 3)
    assert len({tuple(drawn(seed, step)) for seed in (0, 1) for step in (0, 1)}) == 4


def test_on_a_large_source_a_worker_reads_only_its_own_blocks(monkeypatch):
    lanes_from(monkeypatch, 500)
    batches = BatchOrder([64_000], [128], seed=0)
    quarter = np.concatenate([batches.at(step, slice(32, 64))[1] for step in range(500)])
    assert len(set(quarter // 16)) <= 1.01 * 4000 / 4


def test_a_billion_rows_need_no_table_of_them():
    sources, rows = BatchOrder([10**9], [4096], seed=0).at(10**6, slice(0, 512))
    assert len(set(rows)) == len(sources) == 512


@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=5), st.integers(5, 500))
def test_every_source_has_a_fixed_share_of_the_batch(shares, batch_size):
    counts = source_counts(batch_size, shares)
    assert sum(counts) == batch_size
    assert min(counts) >= 1
    assert all(
        abs(n - batch_size * s / sum(shares)) < len(shares) + 1
        for n, s in zip(counts, shares, strict=True)
    )


def test_every_group_holds_the_same_mix():
    sources, _ = BatchOrder([100, 100], [48, 16], seed=0).at(0, slice(None))
    assert sources.reshape(4, 16).sum(1).tolist() == [4] * 4


@given(st.integers(4, 1000), st.integers(1, 4), st.integers(1, 300))
def test_workers_hold_whole_groups_in_order(batch_size, workers, limit):
    held = []
    for rank in range(workers):
        start, parts = micro_batches(batch_size, rank, workers, limit)
        assert start == sum(held)
        held += [group for part in parts for group in part]
    assert held == group_sizes(batch_size)


def joined(micro_batches):
    images, valid = (
        torch.cat([getattr(part, name) for part in micro_batches]) for name in ("images", "valid")
    )
    return images, [caption for part in micro_batches for caption in part.captions], valid


def test_batches_are_the_same_however_they_are_shared_or_cached(project):
    project.colours()
    project.build("labels", "photos", shard_size=10)
    settings = {
        "sources": [(project.dataset(), 1)],
        "batch_size": 12,
        "image_size": 32,
        "flip": True,
    }
    cached = Loader(**settings, cache_bytes=1 << 30)
    shared = [Loader(**settings, rank=rank, workers=3, micro_batch_size=3) for rank in range(3)]
    for step in range(5):
        images, captions, valid = joined(cached[step])
        other_images, other_captions, _ = joined(
            [part for loader in shared for part in loader[step]]
        )
        assert torch.equal(images, other_images)
        assert captions == other_captions
        assert valid.all()
        strongest = images.float().mean((1, 2)).argmax(1)
        assert all(
            list(COLOURS)[channel] in text
            for channel, text in zip(strongest, captions, strict=True)
        )


def test_an_undecodable_sample_is_masked_and_not_replaced(project):
    project.colours(each=4)
    row = project.build("labels", "photos")["red/0.png"]
    loader = Loader([(project.dataset(), 1)], batch_size=12, image_size=32)
    _, before, _ = joined(loader[0])
    with open(project.root / row.tar, "r+b") as tar:
        tar.seek(row.offset)
        tar.write(bytes(row.size))
    _, after, valid = joined(loader[0])
    assert after == before
    assert [text for text, ok in zip(after, valid, strict=True) if not ok] == [row.text]


def test_remote_tars_are_copied_within_the_bound(project, tmp_path, monkeypatch):
    project.colours()
    project.build("labels", "photos", shard_size=6)
    local = project.dataset()
    remote = Dataset(Storage(f"memory://{unique_name()}"), local.output)
    for file in [*local.output.files, *local.output.tars]:
        remote.storage.write(file.path, local.storage.read(file.path))
    cache = DiskCache(tmp_path / "cache", int(2.5 * local.output.tars[0].size))
    loader = Loader([(remote, 1)], batch_size=24, image_size=32, disk_cache=cache)
    expected = joined(Loader([(local, 1)], batch_size=24, image_size=32)[0])[0]
    assert torch.equal(joined(loader[0])[0], expected)

    def copied():
        return [
            tar
            for tar in local.output.tars
            if cache._copy_of(remote.storage.url(tar.path)).exists()
        ]

    held = wait_until(lambda: len(copied()) == 2 and copied())
    for tar in held:
        remote.storage.remove(tar.path)
    assert torch.equal(joined(loader[0])[0], expected)
    assert copied() == held

    monkeypatch.setattr(disk_cache, "IN_USE_SECONDS", 0)
    cache._asked.clear()
    other = next(tar for tar in local.output.tars if tar not in held)
    cache.want([remote.storage.url(other.path)])
    wait_until(lambda: other in copied())
    assert len(copied()) == 2
    cache.close()
    assert not cache.folder.exists()
