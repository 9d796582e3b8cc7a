import csv
import json
import tarfile

import pytest
from PIL import Image

import pipeline
from stages.errors import SettingsError
from tests.documents import PROSE, locked_pdf, pdf, scan, text
from tests.helpers import encoded


def numbered(count, name="Page"):
    return pdf(*(text([f"{name} {number + 1}"]) for number in range(count)))


def read(project, **settings):
    project.define(data={"stage": "ocr", "source": "docs", "max_rejected": 1} | settings)
    return project.run().steps["data"]


def pages(project):
    return {(row.source, row.page): row.reason or row.text for row in project.dataset().all_rows()}


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_bad_file_or_page_costs_itself_alone(project):
    first, last = text(["First"]), text(["Last"])
    project.write("docs/huge.pdf", pdf(first, (first, "/MediaBox[0 0 14400 14400]"), last))
    project.write("docs/slow.pdf", pdf(first, first + "/X Do", last))
    project.write("docs/locked.pdf", locked_pdf())
    project.write("docs/broken.pdf", pdf(first)[:200])
    project.write("docs/empty.pdf", b"")
    project.write("docs/letter.docx", b"PK\3\4")
    project.write("docs/notes.txt", "not a document")
    metrics = read(project, page_timeout=4).metrics
    assert pages(project) == {
        **{(name, 1): "First" for name in ("huge.pdf", "slow.pdf")},
        **{(name, 3): "Last" for name in ("huge.pdf", "slow.pdf")},
        ("huge.pdf", 2): "page_too_large",
        ("slow.pdf", 2): "timeout",
        ("locked.pdf", 0): "needs_password",
        ("broken.pdf", 0): "broken_pdf",
        ("empty.pdf", 1): "not_an_image",
        ("letter.docx", 1): "not_an_image",
    }
    assert (metrics["samples"], metrics["retryable"]) == (4, 1)
    assert read(project, page_timeout=2).metrics["processed"] == 1  # Other limits, another try.


def test_pages_are_spread_and_only_new_documents_are_read(project):
    project.write("docs/Annual_Reports/long.pdf", numbered(30))
    project.write("docs/memos/a.PDF", numbered(2, "Memo"))
    first = read(project)
    assert (first.metrics["processed"], first.metrics["shards_built"] > 4) == (32, True)
    rows = list(project.dataset().rows())
    assert {(r.source, *r.labels, *r.classes) for r in rows} == {
        ("Annual_Reports/long.pdf", "Annual_Reports", "annual reports"),
        ("memos/a.PDF", "memos", "memos"),
    }
    assert len({(row.source, row.split) for row in rows}) == 2
    drawn = project.mlflow().client.list_artifacts(first.run_id, "pages")
    assert len(drawn) == 6

    project.write("docs/memos/b.png", encoded(scan(), "PNG"))
    project.write("docs/memos/a.PDF", numbered(1, "Changed"))
    assert read(project).metrics["processed"] == 2
    assert pages(project) == {
        **{("Annual_Reports/long.pdf", n): f"Page {n}" for n in range(1, 31)},
        ("memos/a.PDF", 1): "Changed 1",
        ("memos/b.png", 1): "\n".join(PROSE),
    }


def test_an_export_has_shards_text_tables_and_crops(project):
    project.write("docs/a.pdf", pdf(text(["=SUM 1"]) + text(PROSE, y=500), "", text(["End"])))
    project.write("docs/locked.pdf", locked_pdf())
    read(project)
    out = project.folder / "out"
    pipeline.export(project.file, "data", out, crops=True)

    prose = "\n".join(PROSE)
    assert (out / "text/a.pdf.txt").read_text() == f"=SUM 1\n\n{prose}\n\f\n\fEnd\n"
    assert [(row["page"], row["rejected"][:14]) for row in table(out / "pages.csv")] == [
        *((page, "") for page in "123"),
        ("", "needs_password"),
    ]
    regions = table(out / "regions.csv")
    assert [row["text"] for row in regions] == ["'=SUM 1", " ".join(PROSE), "End"]
    width = int(regions[1]["x1"]) - int(regions[1]["x0"])
    assert Image.open(out / regions[1]["crop"]).width == width
    assert len(table(out / "words.csv")) == 3 + len(prose.split())
    with tarfile.open(out / "00000.tar") as tar:
        key = table(out / "pages.csv")[2]["key"]
        fields = json.load(tar.extractfile(f"{key}.json"))
        assert tar.extractfile(f"{key}.txt").read() == b"End"
        assert Image.open(tar.extractfile(f"{key}.jpg")).height == 1600
    assert (fields["source"], fields["page"]) == ("a.pdf", 3)
    assert fields["regions"] == [fields["words"][0] | {"words": [0, 1]}]

    project.write("out/text/corrections.txt", "mine")
    pipeline.export(project.file, "data", out)
    assert (list(out.glob("crops/*/*")), (out / "text/corrections.txt").read_text()) == ([], "mine")
    project.write("mine/text/essay.txt", "mine")
    with pytest.raises(SettingsError, match="already holds text"):
        pipeline.export(project.file, "data", project.folder / "mine")


def test_ocr_is_scored_against_annotations(project):
    for name in ("a", "b", "unannotated"):
        project.write(f"docs/images/{name}.png", encoded(scan(PROSE[:1]), "PNG"))
    for name, line in (("a", PROSE[0]), ("B", PROSE[0].replace("dawn", "dusk"))):
        project.write(f"docs/boxes/{name}.txt", f"60,82,745,82,745,110,60,110,{line}")
    project.define(
        data={"stage": "ocr", "source": "docs"},
        truth={"stage": "ocr", "source": "docs/images", "annotations": "docs/boxes"},
        scores={"stage": "evaluate", "from": "data", "truth": "truth"},
    )
    steps = project.run().steps
    assert steps["truth"].metrics["rejected/no_annotation"] == 1
    scores, letters = steps["scores"].metrics, 2 * len(PROSE[0].replace(" ", ""))
    assert (scores["ocr_quality/pages"], scores["ocr_quality/word_f1"]) == (2, 19 / 20)
    assert scores["ocr_quality/character_error"] == 3 / letters


def test_an_image_never_takes_its_namesakes_annotation(project):
    for folder in ("invoice", "memo"):
        project.write(f"docs/{folder}/001.png", encoded(scan([]), "PNG"))
    project.write("boxes/invoice/001.txt", "1,2,90,2,90,20,1,20,TOTAL")
    read(project, annotations="boxes")
    assert pages(project) == {("invoice/001.png", 1): "TOTAL", ("memo/001.png", 0): "no_annotation"}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"stage": "ocr", "source": "notes"}, "no PDF or image here"),
        ({"stage": "ocr", "source": "photos", "annotations": "photos"}, "no .json"),
        ({"stage": "pretrain", "method": "udoc", "from": "photos"}, "photos has no pages"),
        (
            {"stage": "pretrain", "method": "udoc", "from": "photos", "flip": True},
            "no use for flip",
        ),
        (
            {"stage": "evaluate", "from": "photos", "tasks": "ocr_quality"},
            "needs the setting truth",
        ),
        ({"stage": "evaluate", "from": "photos"}, "name the model"),
    ],
)
def test_wrong_requests_are_explained(project, step, message):
    project.colours(each=1)
    project.write("notes/a.txt", "text")
    project.define(photos={"stage": "labels", "source": "photos"}, wrong=step)
    with pytest.raises(SettingsError, match=message):
        pipeline.plan(project.file)
