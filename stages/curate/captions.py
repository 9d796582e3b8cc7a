"""A block's captions, one by one. A rule drops captions, and a sample goes with its last one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.pieces import Mask, Numbers
from stages.corpus.rows import is_open, rejecting, with_columns

Test = Callable[[pa.Array], object]
"""Which of some captions fail."""


def with_texts(block: pa.Table) -> pa.Table:
    """Adds `texts`: a row's captions, or else its one text."""
    alone = pa.ListArray.from_arrays(np.arange(len(block) + 1), block["text"].combine_chunks())
    texts = pc.if_else(_has_captions(block), block["captions"], alone)
    return with_columns(block, texts=texts, edited=np.zeros(len(block), bool))


def without_texts(block: pa.Table) -> pa.Table:
    """Puts what was edited back in the index's columns. What was first written goes."""
    edited = np.asarray(block["edited"])
    if not edited.any():
        return block
    none = pa.scalar([], block["captions"].type)
    return with_columns(
        block,
        text=pc.list_element(block["texts"], 0),
        captions=pc.if_else(_has_captions(block), block["texts"], none),
        original_captions=pc.if_else(edited, none, block["original_captions"]),
    )


def is_alt_text(block: pa.Table) -> Mask:
    """Rather than a caption that was rendered from labels. A page's text counts as alt-text."""
    labelled = (np.asarray(pc.list_value_length(block["classes"])) > 0) & ~_has_captions(block)
    return ~labelled | (np.asarray(block["page"]) > 0)


def _has_captions(block: pa.Table) -> Mask:
    return np.asarray(pc.list_value_length(block["captions"])) > 0


@dataclass(frozen=True)
class Captions:
    block: pa.Table
    texts: pa.Array
    owners: Numbers
    """The row of each."""

    @classmethod
    def of(cls, block: pa.Table) -> Self:
        lists = block["texts"].combine_chunks()
        return cls(block, lists.flatten(), np.asarray(pc.list_parent_indices(lists)))

    @property
    def ruled(self) -> Mask:
        """Those that the alt-text rules still apply to."""
        return (is_open(self.block) & is_alt_text(self.block))[self.owners]

    def failing(self, test: Test) -> Mask:
        dropped = self.ruled
        dropped[dropped] = np.asarray(test(self.texts.filter(dropped)), bool)
        return dropped

    def dropping(self, dropped: Mask, reason: str) -> pa.Table:
        """A rejected row keeps its captions, to show why it went."""
        left = np.bincount(self.owners[~dropped], minlength=len(self.block))
        block = rejecting(self.block, left == 0, reason)
        removed = dropped & (left > 0)[self.owners]
        return self._rebuilt(block, self.texts, ~removed, removed)

    def replaced(self, texts: pa.Array) -> pa.Table:
        """A caption that has become empty or a repeat goes, unless it is the row's only one."""
        changed = np.asarray(pc.not_equal(texts, self.texts))
        codes = np.asarray(texts.dictionary_encode().indices)
        staying = np.zeros(len(texts), bool)
        staying[np.unique(self.owners * len(texts) + codes, return_index=True)[1]] = True
        filled = np.asarray(pc.not_equal(texts, ""))
        has_text = np.bincount(self.owners[filled], minlength=len(self.block)) > 0
        return self._rebuilt(
            self.block, texts, staying & (filled | ~has_text[self.owners]), changed
        )

    def _rebuilt(self, block: pa.Table, texts: pa.Array, staying: Mask, changed: Mask) -> pa.Table:
        if not changed.any():
            return block
        ends = np.bincount(self.owners[staying], minlength=len(block)).cumsum()
        lists = pa.ListArray.from_arrays(np.append(0, ends), texts.filter(staying))
        edited = np.array(block["edited"])
        edited[self.owners[changed]] = True
        return with_columns(block, texts=lists, edited=edited)


def words_of(texts: pa.Array) -> pa.ListArray:
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(texts))


def count_words(texts: pa.Array) -> Numbers:
    return np.asarray(pc.list_value_length(words_of(texts))) * np.asarray(pc.not_equal(texts, ""))
