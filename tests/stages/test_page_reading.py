"""One page at a time, through the real engine and pdfium."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cluster.listing import File
from stages.errors import Rejected
from stages.ocr.composing import grouped
from stages.ocr.geometry import moved
from stages.ocr.reader import PageReader
from stages.ocr.scoring import count_matches, scores_of
from stages.ocr.settings import ReadingSettings
from stages.shards.pages import Word, layout_of
from tests.documents import PROSE, pdf, scan, text
from tests.helpers import encoded

WORDS = " ".join(PROSE).split()
READER = PageReader(ReadingSettings(image_size=1000))


@pytest.fixture
def read(tmp_path_factory):
    def call(data, number=1, reader=READER, annotation=None):
        path = tmp_path_factory.mktemp("page") / "document"
        path.write_bytes(data if isinstance(data, bytes) else encoded(data, "PNG"))
        if annotation:
            (beside := path.with_name(annotation[0])).write_bytes(annotation[1].encode())
            annotation = File(beside.name, str(beside), 1)
        page = reader(str(path), number, annotation)
        return layout_of(page.layout) | {
            "text": page.text,
            "image": Image.open(io.BytesIO(page.image)),
        }

    return call


def texts(page, part="words"):
    return [item["text"] for item in page[part]]


def assert_boxes_lie_on_the_ink(page):
    ink = np.asarray(page["image"].convert("L")) < 160
    outside = ink.copy()
    for x0, y0, x1, y1 in (word["box"] for word in page["words"]):
        assert ink[y0:y1, x0:x1].mean() > 0.05
        outside[max(0, y0 - 1) : y1 + 1, max(0, x0 - 1) : x1 + 1] = False
    assert outside.sum() < 0.01 * ink.sum()


@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 3, -7, 184])
def test_a_scan_is_put_upright_and_read(read, degrees):
    turned = scan().rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    page = read(turned)
    assert (texts(page, "lines"), page["read_by"]) == (PROSE, "ocr")
    assert abs((page["rotation"] - degrees + 180) % 360 - 180) < 0.5
    assert_boxes_lie_on_the_ink(page)
    x0, y0, x1, y1 = moved(page["words"][1]["box"], np.array(page["to_original"]))[0]
    assert np.asarray(turned.crop((x0, y0, x1, y1)).convert("L")).mean() < 225


def test_accents_symbols_and_light_text_are_read(read):
    lines = ["Élève, garçon, où est le cœur de Noël", "Straße mañana 20 € and α + β"]
    page = read(scan(lines, ink="white", paper="navy"))
    assert texts(page, "lines")[0] == lines[0]
    assert {"Straße", "mañana", "€", "α", "β"} <= set(texts(page))


def test_an_unknown_script_is_never_given_as_latin(read):
    russian = ["Все счастливые семьи похожи друг на друга", "Москва является столицей страны"]
    with pytest.raises(Rejected, match="unreadable_writing"):
        read(scan(russian))
    page = read(scan([*PROSE, *russian]))
    assert (texts(page), len(page["unread"])) == (WORDS, 2)


def test_blank_pages_are_pages(read):
    for data in (scan([]), pdf(""), Image.new("L", (1, 1))):
        assert (read(data)["text"], read(data)["words"]) == ("", [])


def test_each_frame_of_a_fax_is_a_page_with_square_pixels(read):
    frames = [scan(PROSE[n:][:2], (900, 600)).resize((1800, 600)) for n in (0, 2)]
    fax = encoded(frames[0], "TIFF", save_all=True, append_images=frames[1:], dpi=(200, 100))
    page = read(fax, 2)
    assert (texts(page, "lines"), page["pages"], page["image"].size) == (PROSE[2:], 2, (1000, 667))


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("crop", ["", "/CropBox[50 400 500 750]", "/MediaBox[-90 300 520 760]"])
def test_a_text_layer_lies_on_the_ink_whatever_the_rotation_and_crop(read, rotation, crop):
    page = read(pdf((text(PROSE), f"/Rotate {rotation}{crop}")))
    assert (texts(page, "lines"), page["read_by"]) == (PROSE, "text_layer")
    assert (page["rotation"] + rotation) % 360 == 0
    assert_boxes_lie_on_the_ink(page)


def test_text_that_cannot_be_seen_is_left_out(read):
    hidden = text(["cropped away"], y=100) + "1 g " + text(["white on white"], y=500)
    assert texts(read(pdf((text(PROSE) + hidden, "/CropBox[0 400 612 792]")))) == WORDS


def test_text_that_is_blacked_out_or_typed_over_is_left_out(read):
    hidden = (
        text(["Jonathan 42 [SECRET]"], y=500)
        + "71 498 63 11 re f 138 498 44 11 re f "
        + text(["old figure"], y=400)
    )
    corrected = "1 g 70 396 90 14 re f 0 g " + text(["-"], y=300) + text(["new number"], y=400)
    assert texts(read(pdf(text(PROSE) + hidden + corrected))) == [*WORDS, "new", "number", "-"]


@pytest.mark.parametrize("turn", ["1 0 0 1", ".8 .6 -.6 .8"])
@pytest.mark.parametrize("body", ["q 450 0 0 320 50 450 cm /I Do Q ", text(PROSE)])
def test_a_watermark_hides_nothing(read, turn, body):
    mark = f"q .9 G BT 1 Tr /F 70 Tf {turn} 100 650 Tm (DRAFT) Tj ET Q "
    found = texts(read(pdf(body + mark, image=scan())))
    assert len(set(found) & set(WORDS)) >= 0.8 * len(set(WORDS))  # It is drawn over a few.


def test_text_on_its_side_stays_one_line(read):
    aside = "BT /F 14 Tf 0 1 -1 0 40 300 Tm (Printed on 28 April in Paris) Tj ET "
    assert sorted(texts(read(pdf(text(PROSE) + aside)), "lines")) == sorted(
        [*PROSE, "Printed on 28 April in Paris"]
    )


def test_a_font_that_lies_is_read_by_ocr_and_odd_words_that_are_true_are_kept(read):
    page = read(pdf(text(PROSE, font="G")))
    assert (texts(page), page["read_by"]) == (WORDS, "ocr")
    page = read(pdf(text(PROSE[:3]) + text(PROSE[3:], y=658.75, font="G")))
    assert (texts(page), page["read_by"]) == (WORDS, "text_layer+ocr")
    codes = ["XK7-PQ2 ZXCVB9 TRN44X", "QWRT-88 BCDF12 MNP0K"]
    assert read(pdf(text(codes)))["read_by"] == "text_layer"


@pytest.mark.parametrize("degrees", [0, 180])
def test_a_scan_under_a_typed_stamp_is_read_too(read, degrees):
    content = "q 450 0 0 320 50 300 cm /I Do Q " + text(["Exhibit 12"], y=700)
    page = read(pdf(content, image=scan().rotate(degrees)))
    assert page["read_by"] == "text_layer+ocr"
    assert sorted(texts(page, "lines")) == sorted(["Exhibit 12", *PROSE])
    assert_boxes_lie_on_the_ink(page)


def test_columns_are_read_one_at_a_time_between_their_title_and_what_follows(read):
    def column(name):
        return [f"{name} column line number {number} of the page" for number in range(6)]

    left, right = column("left"), column("right")
    title, heading = "A title that runs over both of the columns below", "Notes"
    footer = "A last line which is long enough to run under both of the columns that stand above it"
    # Drawn row by row, with the paragraphs of both columns ending at one height.
    rows = "".join(
        text([a], 72, y) + text([b], 320, y)
        for a, b, y in zip(left, right, (660, 647, 634, 600, 587, 574), strict=True)
    )
    content = (
        text([footer], y=500) + rows + text([title], 130, 700, size=16) + text([heading], y=530)
    )
    for reader in (READER, PageReader(ReadingSettings(text_layer=False))):
        page = read(pdf(content), reader=reader)
        assert texts(page, "lines") == [title, *left, *right, heading, footer]
        assert texts(page, "regions")[1:3] == [" ".join(left[:3]), " ".join(left[3:])]


def test_a_table_is_read_row_by_row(read):
    rows = [
        ("Large green apples", "3", "4.50"),
        ("Very ripe bananas", "12", "2.10"),
        ("Dark chocolate", "1", "3"),
    ]
    columns = zip(zip(*rows, strict=True), (72, 250, 400), strict=True)
    page = read(pdf("".join(text(cells, x) for cells, x in columns)))
    assert texts(page, "regions") == [cell for row in rows for cell in row]


def test_regions_can_be_sentences(read):
    lines = ["Dr. Lee opened the gates at 6.30 a.m. sharp. Then the", "boats went out. Why not?"]
    page = read(pdf(text(lines)), reader=PageReader(ReadingSettings(regions="sentence")))
    assert texts(page, "regions") == [
        "Dr. Lee opened the gates at 6.30 a.m. sharp.",
        "Then the boats went out.",
        "Why not?",
    ]
    assert page["text"] == "\n".join(lines)


boxes = st.tuples(*[st.integers(-20, 300)] * 2, st.integers(0, 90), st.integers(0, 30))


@given(st.lists(st.lists(boxes, min_size=1, max_size=4), max_size=25), st.booleans())
def test_any_words_each_land_in_one_line_and_one_region(runs, by_sentence):
    numbered = [
        [Word(f"W{r}x{n}.", (x, y, x + w, y + h)) for n, (x, y, w, h) in enumerate(run)]
        for r, run in enumerate(runs)
    ]
    words, lines, regions = grouped(numbered, (300, 300), by_sentence)
    assert sorted(w["text"] for w in words) == sorted(w.text for run in numbered for w in run)
    for parts in (lines, regions):
        assert [n for part in parts for n in range(*part["words"])] == list(range(len(words)))
    assert all(
        0 <= x0 < x1 <= 300 and 0 <= y0 < y1 <= 300 for x0, y0, x1, y1 in (w["box"] for w in words)
    )


def test_annotations_replace_ocr_and_are_scaled_with_the_image(read):
    name = {"text": "Name:", "box": [100, 200, 300, 240]}
    form = [
        {"text": "Ann Lee", "box": [400, 200, 750, 240], "label": "ANSWER"},
        name | {"label": "question", "words": [name]},
    ]
    page = read(
        scan([], (2000, 1000)), annotation=("a.json", "\ufeff" + json.dumps({"form": form}))
    )
    assert [(r["text"], r["label"], r["box"]) for r in page["regions"]] == [
        ("Name:", "question", [50, 100, 150, 120]),
        ("Ann Lee", "answer", [200, 100, 375, 120]),
    ]
    page = read(scan([]), annotation=("a.txt", "1,2,90,2,90,20,1,20,TOTAL 1,50\r\n\r\n"))
    assert (texts(page), page["read_by"]) == (["TOTAL", "1,50"], "annotation")
    for wrong in (
        ("a.json", '{"form": [{"text": "x"}]}'),
        ("a.json", "{"),
        ("a.txt", "1,2,x"),
        ("a.txt", "0,0,.5,0,.5,.1,0,.1,shares"),
        ("a.txt", "901,2,990,2,990,20,901,20,outside"),
    ):
        with pytest.raises(Rejected, match="unreadable_annotation"):
            read(scan([]), annotation=wrong)


def test_the_scores_of_a_reading():
    true = [
        Word("Fax", (0, 0, 30, 10)),
        Word("number", (35, 0, 95, 10)),
        Word("two", (0, 20, 30, 30)),
    ]
    assert scores_of(count_matches(true, true)) == {"word_f1": 1, "character_error": 0, "box_f1": 1}
    found = [Word("Faxnumbar", (0, 0, 95, 10)), Word("two", (22, 20, 52, 30))]
    assert scores_of(count_matches(found, true)) == {
        "word_f1": 2 / 5,
        "character_error": 1 / 12,
        "box_f1": 0,
    }
    assert scores_of(count_matches([], true))["character_error"] == 1
    assert count_matches(true[:1], [Word("FAX", true[0].box)])["same_box"] == 1
