"""Edits captions. Masks come last, so that no rewrite can bring back what they hide."""

import pyarrow as pa
import pyarrow.compute as pc

from stages.corpus.rows import rejecting
from stages.curate.captions import Captions, count_words, words_of
from stages.curate.stage import Curate
from stages.errors import SettingsError

# By their shape, since digits alone would take dates, prices and sizes too.
PHONES = (
    r"\+\d(?:[ .\-()/]{0,3}\d){7,14}\b",
    r"\b00[1-9]\d{0,2}(?:[ .\-]\d{1,4}){3,6}\b",
    r"(?:\b1[ .\-]?)?\(\d{2,5}\)[ .\-]?\d{3,4}[ .\-]?\d{3,4}\b",
    r"\b(?:1[ .\-])?\d{3}[ .\-]\d{3}[ .\-]\d{4}\b",
    r"\b0\d{1,4}[ \-/]\d{3,4}[ \-]?\d{3,5}\b",
    r"\b0\d(?:[ .\-]\d\d){4}\b",
    r"\b0[1-9]\d{8,9}\b",
)
CUES = r"tel|t[eé]l[eé][fp]h?on[eo]?|phone|call|fax|whatsapp|mobile|cell"
LOCAL = r"\d{3}[ .\-]\d{4}|\d{7,12}|\d{2,5}(?: \d{2,5}){1,4} ?\d{3}"
AFTER_A_CUE = rf"(?i)(\b(?:{CUES})(?: us| me)?(?: at| on)?[ .:#]{{1,3}})(?:{LOCAL})\b"
DOMAIN = r"(?:\pL[\pL\pN\-]*|\pN[\pL\pN\-]{2,}|\d\d)"  # Not the 2x of logo@2x.png.
AT, DOT = r"(?:@| ?[\[(]at[\])] ?)", r"(?:\.| ?[\[(]dot[\])] ?)"
MASKS = {
    "email": [(rf"[\pL\pN._%+\-]+{AT}{DOMAIN}{DOT}(?:[\pL\pN\-]+{DOT})*\pL{{2,}}", "<EMAIL>")],
    "phone": [("|".join(PHONES), "<PHONE>"), (AFTER_A_CUE, r"\1<PHONE>")],
}


def rewritten(block: pa.Table, stage: Curate) -> pa.Table:
    if pc.max(block["page"]).as_py():
        message = "A page's words are also in its layout and its picture, and cannot be rewritten."
        raise SettingsError(message, "mask" if stage.mask else "rewrite")
    captions = Captions.of(block)
    ruled = captions.ruled
    texts = captions.texts.filter(ruled)
    for pattern, replacement in stage.rewrite:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    if stage.rewrite_with:
        own = map(stage.rewrite_with.load(), texts.to_pylist())
        texts = pa.array([str(text or "") for text in own], pa.string())
    texts = pc.binary_join(words_of(texts), " ")
    for pattern, replacement in (pair for kind in sorted(stage.mask) for pair in MASKS[kind]):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    block = captions.replaced(pc.replace_with_mask(captions.texts, pa.array(ruled), texts))
    emptied = (count_words(pc.list_element(block["texts"], 0)) == 0) & block["edited"].to_numpy()
    return rejecting(block, emptied, "rewrite" if stage.rewrite else "rewrite_with")
