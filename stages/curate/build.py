"""The order in which `curate` does its work."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from cluster.errors import Failure
from stages.corpus.corpus import Corpus
from stages.corpus.rows import Role, is_open, with_columns
from stages.curate import RULES, choosing, duplicates, frequency
from stages.curate.captions import with_texts
from stages.curate.frozen import freeze, frozen_set
from stages.curate.ordering import put_in_order
from stages.curate.publishing import copy_to_shards, write_index
from stages.curate.rules import Rules, check_columns
from stages.curate.scoring import drop_mismatched
from stages.curate.stage import Curate
from stages.curate.words import read_words
from stages.events import Note
from stages.output import Output
from stages.shards.dataset import Dataset, require_samples
from stages.shards.pool import COPIES, Pool
from stages.shards.summary import rejections_of, summarise
from stages.shards.writer import ROWS_PER_PART, account_for, log_samples
from stages.stage import Context

MOST_SLOW_ROWS_WITHOUT_RAY = 150_000


def curate(context: Context, stage: Curate) -> Output:
    inputs = list(map(context.dataset, stage.from_))
    require_samples(", ".join(stage.from_), *inputs)
    check_columns(stage, inputs)
    held_out = list(map(context.dataset, stage.decontaminate))
    frozen = frozen_set(context.storage, stage.freeze_test) if stage.freeze_test else None
    given = [*inputs, *filter(None, [frozen])]
    tars = {tar.path: tar for dataset in given for tar in dataset.output.tars}
    with Corpus.sized_for(context, [*given, *held_out]) as corpus:
        scored = _filter(corpus, stage, inputs)
        _choose(corpus, stage, held_out, frozen)
        edited = sum(corpus.each(_count_edited, corpus.blocks).values())
        put_in_order(corpus, stage.seed if stage.shuffle else None)
        copied = {}
        if stage.stores_shards():
            pool = Pool.open(context.storage, COPIES)
            copied = copy_to_shards(corpus, pool, stage.shard_size or ROWS_PER_PART)
        parts = write_index(corpus, context.attempt_folder)

    splits = stage.shares or {name: 0 for own in inputs for name in own.output.subsets if name}
    output = summarise(parts, tars | {tar.path: tar for tar in copied}, splits)
    if output.metrics["samples"] == len(frozen or ()) and output.metrics["rejected"]:
        raise Failure(_nothing_kept(stage, rejections_of(output.metrics)))
    account_for(context, parts, output, max_rejected=1)
    for name in (name for name in stage.shares or () if not output.metrics[f"split/{name}"]):
        context.log(Note(f"The split {name} is empty: the samples form too few separate groups."))
    if stage.freeze_test and frozen is None:
        freeze(context, stage.freeze_test, Dataset(context.storage, output, "test"))
        context.log(Note(f"The test split is now frozen as {stage.freeze_test}."))
    log_samples(context, output)
    output = output.with_fields(stored_with=inputs[0].output.stored_with)
    built = sum(copied.values())
    work = {"processed": scored, "shards_built": built, "shards_reused": len(output.tars) - built}
    return output.with_metrics(captions_edited=edited, **work)


def _filter(corpus: Corpus, stage: Curate, inputs: list[Dataset]) -> int:
    """Returns how many pairs it had to score."""
    corpus.announce("applying the rules")
    files = corpus.context.files.get("blocked_words_file", ())
    listed = (word for file in files for word in read_words(file))
    rules = Rules(stage, corpus.context.storage, [*stage.blocked_words, *listed])
    # A function may read every image.
    slow = stage.keep_if or (stage.language and sum(map(len, inputs)) > MOST_SLOW_ROWS_WITHOUT_RAY)
    corpus.add(inputs, Role.INPUT, lambda block: rules(_afresh(block)), bool(slow))
    if stage.max_caption_repeats:
        frequency.drop_repeated(corpus, stage.max_caption_repeats)
    if stage.vocabulary:
        frequency.drop_rare(corpus, stage.vocabulary)
    return drop_mismatched(corpus, stage, stage.score_with) if stage.score_with else 0


def _choose(corpus: Corpus, stage: Curate, held_out: list[Dataset], frozen: Dataset | None) -> None:
    corpus.add(held_out, Role.HELD_OUT)
    corpus.add([frozen] if frozen else [], Role.FROZEN, with_texts)
    if held_out or stage.shares or stage.dedup in ("near", "pairs"):
        duplicates.group_near_copies(corpus)
    if stage.dedup != "none":
        duplicates.drop_duplicates(corpus, stage.dedup)
    if stage.sample:
        choosing.keep_sample(corpus, stage.sample, stage.seed)
    if stage.shares:
        choosing.assign_splits(corpus, stage.shares, stage.split_by)


def _afresh(block: pa.Table) -> pa.Table:
    return with_columns(block, copy_of=pa.repeat("", len(block)))


def _count_edited(block: pa.Table) -> int:
    return int(np.sum(np.asarray(block["edited"]) & is_open(block)))


def _nothing_kept(stage: Curate, counts: Mapping[str, int]) -> str:
    reason = max(counts, key=RULES.index)
    value = stage.chosen().get(reason)
    origin = f", with preset {stage.preset}" if stage.preset else ""
    rule = f"{reason} ({value}{origin})" if value else reason
    return f"{rule} dropped all of the {counts[reason]:,} samples that reached it; loosen it."
