"""The rules that count over all inputs. Samples that other rules rejected are counted too."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.corpus import Corpus, Shelves
from stages.corpus.pieces import Numbers, Routed, codes_of, partition_of
from stages.corpus.rows import homeward, mask_of, places_of
from stages.curate.captions import Captions, count_words, is_alt_text, words_of

HIGHEST_COUNT = 1 << 16


def drop_repeated(corpus: Corpus, most: int) -> None:
    corpus.announce("counting captions")
    sent = corpus.scatter(partial(_by_term, corpus.partitions, False), corpus.blocks)
    _drop(
        corpus,
        corpus.scatter(lambda t: _flagged(t, _counts(t) > most), sent),
        "max_caption_repeats",
    )


def drop_rare(corpus: Corpus, vocabulary: int) -> None:
    """Terms that are as common as the last one of the vocabulary all belong to it."""
    corpus.announce("counting words")
    words = corpus.each(lambda block: count_words(Captions.of(block).texts).sum(), corpus.blocks)
    if 2 * sum(words.values()) <= vocabulary:
        return
    sent = corpus.scatter(partial(_by_term, corpus.partitions, True), corpus.blocks)
    at_least = np.sum(list(corpus.each(_terms_by_count, sent).values()), 0)[::-1].cumsum()[::-1]
    least = np.flatnonzero(at_least >= vocabulary).max(initial=0)
    _drop(corpus, corpus.scatter(lambda t: _flagged(t, _counts(t) < least), sent), "vocabulary")


def _by_term(partitions: int, in_words: bool, block: pa.Table) -> Routed:
    """Each caption, or each of its words and pairs of words, with an id for the caption."""
    captions = Captions.of(block)
    places = np.flatnonzero(is_alt_text(block)[captions.owners] & (count_words(captions.texts) > 0))
    terms, ids = pc.utf8_lower(captions.texts.take(places)), block["id"][0].as_py() + places
    if in_words:
        lists = words_of(terms)
        words, ids = lists.flatten(), ids[np.asarray(pc.list_parent_indices(lists))]
        firsts = np.flatnonzero(ids[:-1] == ids[1:])
        pairs = pc.binary_join_element_wise(words.take(firsts), words.take(firsts + 1), " ")
        terms, ids = pa.concat_arrays([words, pairs]), np.append(ids, ids[firsts])
    return pa.table({"id": ids, "term": terms}), partition_of(terms, partitions)


def _counts(table: pa.Table) -> Numbers:
    codes = codes_of(table["term"])
    return np.bincount(codes)[codes]


def _terms_by_count(table: pa.Table) -> Numbers:
    counts = np.bincount(codes_of(table["term"])).clip(max=HIGHEST_COUNT)
    return np.bincount(counts, minlength=HIGHEST_COUNT + 1)


def _flagged(table: pa.Table, failing: object) -> Routed:
    return homeward(table.select(["id"]).filter(failing))


def _drop(corpus: Corpus, flagged: Shelves, reason: str) -> None:
    def drop(block: pa.Table, own: pa.Table) -> pa.Table:
        captions = Captions.of(block)
        return captions.dropping(
            mask_of(places_of(own), len(captions.texts)) & captions.ruled, reason
        )

    corpus.update(drop, flagged)
