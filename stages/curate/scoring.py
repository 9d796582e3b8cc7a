"""Drops the captions that fit their image least. A pair is scored once, ever."""

import math
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cluster.worker import Deferred
from stages.corpus.corpus import Corpus
from stages.corpus.cutoff import Values, cutoff
from stages.corpus.rows import is_open, with_columns
from stages.corpus.unknown import LOCATION, fill_on_devices
from stages.curate.captions import Captions
from stages.curate.stage import Curate
from stages.hashing import digest, digest_of_text
from stages.model_source import digest_of_model, is_small, place_of
from stages.shards.memo import Memo

REVISION = 1
PAIRS_PER_TASK = 256


def drop_mismatched(corpus: Corpus, stage: Curate, model: str) -> int:
    """Returns how many pairs were new."""
    context = corpus.context
    name = digest([REVISION, digest_of_model(model, context, "score_with")])[:16]
    scores = Memo(context.storage, f"scores-{name}", pa.float64(), about="pair")
    embeddings = Memo(context.storage, f"embeddings-{name}", pa.binary())
    scorer = Deferred("stages.curate.scorer:Scorer", place_of(model, context), scores, embeddings)
    small = is_small(model, context, "score_with")
    new = fill_on_devices(corpus, scores, _pairs, PAIRS_PER_TASK, scorer, small)

    share, least = stage.top_share, -math.inf
    if share:
        ranks = partial(_ranks_in, scores)
        least = cutoff(corpus, ranks, lambda total: math.ceil(round(share * total, 6)))
    corpus.update(partial(_judged, scores, stage.min_score, least))
    return new


def _pairs(block: pa.Table) -> pa.Table:
    """The open rows' images, once with each caption."""
    captions = Captions.of(block)
    wanted = is_open(block)[captions.owners]
    table, texts = (
        block.select(LOCATION).take(captions.owners[wanted]),
        captions.texts.filter(wanted),
    )
    hashed = pa.array(list(map(digest_of_text, texts.to_pylist())), pa.string())
    pairs = pc.binary_join_element_wise(table["sha256"], hashed, "")
    return with_columns(table, text=texts, pair=pairs)


def _ranks(scores: Values) -> Values:
    return ((scores + 1) / 2).clip(0, 1 - 1e-12)


def _ranks_in(scores: Memo, block: pa.Table) -> Values:
    return _ranks(np.asarray(scores.look_up(_pairs(block))))


def _scores_by_caption(scores: Memo, captions: Captions) -> Values:
    """NaN for those of a row that is not open."""
    found = np.full(len(captions.texts), np.nan)
    found[is_open(captions.block)[captions.owners]] = scores.look_up(_pairs(captions.block))
    return found


def _judged(scores: Memo, min_score: float | None, least_rank: float, block: pa.Table) -> pa.Table:
    captions = Captions.of(block)
    found, best = _scores_by_caption(scores, captions), np.full(len(block), np.nan)
    np.fmax.at(best, captions.owners, found)
    captions = Captions.of(with_columns(block, match_score=pa.array(best, from_pandas=True)))
    if min_score is not None:
        captions = Captions.of(captions.dropping(found < min_score, "min_score"))
        found = _scores_by_caption(scores, captions)
    return captions.dropping(_ranks(found) < least_rank, "top_share")
