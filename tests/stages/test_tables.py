import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cluster.listing import list_files
from stages.errors import SettingsError
from stages.sources.detect import open_source
from stages.sources.entry import Wanted
from stages.stage import Context

A, B = "http://a.test/w_1,h_2/a.jpg", "http://b.test/b.jpg"
PAIRS = [(A, ["a café, at night"]), (B, ['the "best" dog'])]
RECORDS = [{"url": url, "caption": text} for url, (text,) in PAIRS]
CLEAN = f'url,caption\n"{A}","a café, at night"\n{B},"the ""best"" dog"\n'


def entries(tmp_path, name, content, **wanted):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    source = open_source(list_files(str(tmp_path / name)), Wanted("caption", **wanted))
    return list(
        source.entries(Context(None, None, None, "", files={"images": source.named_images()}))
    )


SAVED = {
    "clean.csv": CLEAN,
    "bom-crlf.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": f'URL;Caption\n{A};a café, at night\n{B};"the ""best"" dog"',
    "excel.csv": f'sep=;\nImage URL;Alt;;\n;;;\n{A};a café, at night;;\n{B};the "best" dog;;\n',
    "title.csv": "Images\nExported on 2 May, by the web team\n\n" + CLEAN.replace("\n", "\n\n"),
    "spaces.csv": f'url , caption\n "{A}", "a café, at night"\n{B} , the "best" dog \n',
    "unquoted.csv": f'url,caption\n{A},a café, at night\n{B},the "best" dog\n',
    "unquoted-reversed.csv": f'text,url\na café, at night,{A}\nthe "best" dog,{B}\n',
    "repeated-header.csv": CLEAN.replace(f"\n{B}", f"\nurl,caption\n{B}"),
    "cc3m.tsv": f'a café, at night\t{A}\nthe "best" dog\t{B}\n',
    "tabs-named.csv": f'n\tURL\tTEXT\n1\t{A}\ta café, at night\n2\t{B}\tthe "best" dog\n',
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "list.json": "\ufeff" + json.dumps(RECORDS, indent=2),
    "columns.json": json.dumps(
        {key: dict(enumerate(r[key] for r in RECORDS)) for key in RECORDS[0]}
    ),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "lines.jsonl.gz": gzip.compress("\r\n\r\n".join(map(json.dumps, RECORDS)).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_a_list_reads_the_same(tmp_path, name):
    assert [(entry.source, entry.texts) for entry in entries(tmp_path, name, SAVED[name])] == PAIRS


def test_parquet_keeps_the_types_of_the_columns_asked_for(tmp_path):
    table = pa.table({"URL": [A], "TEXT": ["hi"], "similarity": [0.5], "WIDTH": [9]})
    pq.write_table(table, tmp_path / "laion.parquet")
    (entry,) = entries(tmp_path, "laion.parquet", None, keep_columns=["Similarity"])
    assert (entry.source, entry.texts, entry.columns) == (A, ["hi"], '{"Similarity":0.5}')


def test_a_bare_list_of_urls_has_no_captions(tmp_path):
    found = entries(tmp_path, "urls.txt", f"{A}\n\n{B}\n{A}2\n")
    assert [(entry.source, entry.texts) for entry in found] == [(A, []), (B, []), (A + "2", [])]


def test_quoted_line_breaks_are_kept_and_stray_quotes_swallow_nothing(tmp_path):
    text = f'url,caption\n{B}1,"two\nlines"\n{B}2,"never closed\n{B}3,plain\n{B}4,5 inches"\n'
    found = [entry.texts[0] for entry in entries(tmp_path, "t.csv", text)]
    assert found == ["two\nlines", '"never closed', "plain", '5 inches"']


def test_an_unreadable_row_is_rejected_by_its_line(tmp_path):
    text = f"url,caption,n\n{B},one, two,1\n\n,no image,2\n{B},caf\xe9,3\n{B},fine,4\n".encode(
        "latin-1"
    )
    *bad, good = entries(tmp_path, "t.csv", text)
    assert [(e.source, e.reason) for e in bad] == [
        (f"t.csv:{n}", "unreadable_row") for n in (2, 4, 5)
    ]
    assert "UTF-8" in bad[2].detail
    assert good.texts == ["fine"]
    lines = [json.dumps(RECORDS[0]), "{broken", "[1]", json.dumps(RECORDS[1])]
    assert [e.source for e in entries(tmp_path, "t.jsonl", "\n".join(lines))] == [
        A,
        "t.jsonl:2",
        "t.jsonl:3",
        B,
    ]


def test_a_list_of_urls_cannot_name_a_local_file(tmp_path):
    (tmp_path / "secret.jpg").touch()
    found = entries(
        tmp_path, "t.txt", f"{B}\n{B}2\n{B}3\nsecret.jpg\nfile://{tmp_path}/secret.jpg\n"
    )
    assert [entry.reason for entry in found[3:]] == ["bad_url", "bad_url"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", f"url,notes,size\n{B},x,1\n", "no caption column; name one with caption_column"),
        ("t.csv", "who,caption\nme,x\n", "no column of images; name one with image_column"),
        ("t.csv", f"small,big,caption\n{B},{B},x\n", r"several columns of images \(small, big\)"),
        ("t.csv", CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        ("t.json", json.dumps(RECORDS)[:-9], "cannot be read"),
        ("t.parquet", "not parquet", "cannot be read"),
        ("t.xlsx", "PK", "no image, tar or table"),
    ],
    ids=range(8),
)
def test_what_is_ambiguous_or_broken_names_its_cause(tmp_path, name, content, message):
    with pytest.raises(SettingsError, match=message):
        entries(tmp_path, name, content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f'url,caption\n{B},"Sunset\nsource, {B}2"\n', [(B, [f"Sunset\nsource, {B}2"])]),
        (
            "url,caption\nhttp://a.test/i?id=1,Paris,France\n",
            [("http://a.test/i?id=1", ["Paris,France"])],
        ),
        (f"url,caption\n{B}?crop=1,2,a cat\n", [(f"{B}?crop=1,2", ["a cat"])]),
        (f"url,caption,\n{B},one,0.93\n", [(B, ["one"])]),
        (f"url,caption\n{B},\"['one', 'two']\"\n", [(B, ["one", "two"])]),
        (f"url,caption\n{'x' * 2**20},y\n{B},one\n", [("t.csv:2", ()), (B, ["one"])]),
        (
            f"a.test/1,one\n{B},two\n{B}2,three\n",
            [("a.test/1", ()), (B, ["two"]), (f"{B}2", ["three"])],
        ),
    ],
    ids=range(7),
)
def test_awkward_rows_are_neither_mangled_nor_lost(tmp_path, content, expected):
    assert [
        (entry.source, entry.texts) for entry in entries(tmp_path, "t.csv", content)
    ] == expected
