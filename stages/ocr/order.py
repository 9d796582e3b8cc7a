"""Reading order: down the page, but a column at a time where text is set in columns."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from stages.ocr.grouping import Paragraph, reads_leftwards
from stages.shards.pages import Box, around

ACROSS, DOWN = 0, 1
SHORTEST_PROSE_LINE, HEADING_SIZE = 10, 1.15
TOUCHING = 0.25
"""Of a line's height: neighbours may overlap by this much and still be apart."""


class _Block(NamedTuple):
    box: Box
    lines: Paragraph
    number: int


def reading_order(paragraphs: Sequence[Paragraph]) -> list[int]:
    blocks = []
    for number, lines in enumerate(paragraphs):
        left, top, right, bottom = around(line.box for line in lines)
        slack = TOUCHING * min(lines[0].box[3] - lines[0].box[1], right - left)
        blocks.append(_Block((left, top + slack, right, bottom - slack), lines, number))
    return [block.number for block in _ordered(blocks)]


def _ordered(blocks: list[_Block]) -> Iterator[_Block]:
    if len(blocks) < 2:
        yield from blocks
    elif len(bands := _apart(blocks, DOWN)) > 1:
        for group in chain.from_iterable(map(_sections, _sharing_a_gutter(bands))):
            for part in _columns([block for band in group for block in band]) or group:
                yield from _ordered(part)
    elif len(cells := _apart(blocks, ACROSS)) > 1:
        for cell in _in_direction(cells):
            yield from _ordered(cell)
    else:
        yield from sorted(blocks, key=lambda block: (block.box[1], block.box[0]))


def _apart(blocks: Sequence[_Block], axis: int) -> list[list[_Block]]:
    """The groups that white space separates along an axis."""
    groups: list[list[_Block]] = []
    reach = float("-inf")
    for block in sorted(blocks, key=lambda block: block.box[axis]):
        if block.box[axis] >= reach:
            groups.append([])
        groups[-1].append(block)
        reach = max(reach, block.box[axis + 2])
    return groups


def _sharing_a_gutter(bands: Sequence[list[_Block]]) -> Iterator[list[list[_Block]]]:
    """Columns' paragraphs may end at the same height, which alone must not end the columns."""
    group, seen = [bands[0]], bands[0]
    for band in bands[1:]:
        columns = _apart([*seen, *band], ACROSS)
        if len(columns) < 2:
            # One line alone, after the columns, is the heading of what follows.
            heading = len(group) > 1 and sum(len(block.lines) for block in group[-1]) == 1
            yield from [group[:-1], group[-1:]] if heading else [group]
            group, columns = [], [[block] for block in band]
        group.append(band)
        seen = [own[0]._replace(box=around(block.box for block in own)) for own in columns]
    yield group


def _sections(bands: list[list[_Block]]) -> Iterator[list[list[_Block]]]:
    """A large heading with its row to itself, and columns above and below, parts them."""
    abreast = [number for number, band in enumerate(bands) if len(_apart(band, ACROSS)) > 1]
    usual = statistics.median(_print_size(block) for band in bands for block in band)
    start = 0
    for number in range(abreast[0], abreast[-1]) if abreast else ():
        block, *others = bands[number]
        if not others and len(block.lines) == 1 and _print_size(block) > HEADING_SIZE * usual:
            yield from filter(None, (bands[start:number], [bands[number]]))
            start = number + 1
    yield bands[start:]


def _print_size(block: _Block) -> float:
    return block.lines[0].box[3] - block.lines[0].box[1]


def _columns(blocks: Sequence[_Block]) -> list[list[_Block]]:
    """The two sides of the first gutter between texts. Tables and forms have none."""
    columns = _apart(blocks, ACROSS)
    flowing = [_flows(column) for column in columns]
    if not any(flowing) and any(len(own) > 2 and not _is_prose(own) for own in columns):
        return []
    for cut, (left, right) in enumerate(pairwise(columns), 1):
        # A sidebar has more items than the text has paragraphs. Their labels would have as many.
        sidebar = flowing[cut] and len(left) > 2 * len(right) > 2
        sidebar |= flowing[cut - 1] and len(right) > 2 * len(left) > 2
        if sidebar or (_is_prose(left) and any(map(_is_prose, columns[cut:]))):
            sides = (columns[:cut], columns[cut:])
            return _in_direction([[block for own in side for block in own] for side in sides])
    return []


def _flows(blocks: Sequence[_Block]) -> bool:
    return sum(len(block.lines) for block in blocks) >= 2 * len(blocks)


def _is_prose(blocks: Sequence[_Block]) -> bool:
    texts = [line.text for block in blocks for line in block.lines]
    few = len(texts) < 3 and not _flows(blocks)
    if few or sum(text.endswith(":") for text in texts) > len(texts) / 3:
        return False
    wordy = sum(text[:1].isalpha() or text[-1:].isalpha() or " " in text for text in texts)
    return statistics.median(map(len, texts)) >= SHORTEST_PROSE_LINE and wordy > len(texts) / 2


def _in_direction(parts: list[list[_Block]]) -> list[list[_Block]]:
    text = "".join(block.lines[0].text for part in parts for block in part[:3])
    return parts[::-1] if reads_leftwards(text) else parts
