import shutil
import subprocess
from pathlib import Path

import pytest
from selectolax.lexbor import LexborHTMLParser

import pipeline
from tests.helpers import scene
from tests.stages.test_curate import FINE, TINY_MODEL

HOSTILE = '"></figure><script>document.title="taken"</script><img src=x onerror=alert(1)> {{ 7*7 }}'


@pytest.fixture
def page(project):
    project.captioned([HOSTILE, "dog", *(f"{FINE} {n}" + " far" * n for n in range(8))])
    project.write("photos/copy.jpg", scene(2, (80, 60))), project.write("photos/copy.txt", FINE)
    project.write("photos/<b>.jpg", "no image"), project.write("photos/<b>.txt", FINE)
    project.define(
        raw={"stage": "ingest", "source": "photos"},
        data={"stage": "curate", "from": "raw", "min_words": 2, "dedup": "near"},
        model=TINY_MODEL | {"from": "data", "max_steps": 30},
        scores={"stage": "evaluate", "model": "model", "from": "data"},
    )
    project.run()
    project.result = project.run(overrides={"model.seed": 1})
    project.run(overrides={"model.seed": 1})
    return Path(pipeline.report(project.file))


def test_the_page_tells_what_the_run_did_and_is_logged(project, page):
    tree = LexborHTMLParser(page.read_text())

    def texts(selector):
        return [" ".join(node.text(separator=" ").split()) for node in tree.css(selector)]

    assert [text.partition(" · ")[2] == "reused" for text in texts(".graph .status")] == [
        True
    ] * 2 + [False] * 2
    assert texts("#step-data .bars tr") == [
        "Inputs 11",
        "min_words −1 9.1%",
        "dedup −1 9.1%",
        "Kept 9 81.8%",
    ]
    assert texts("#step-data .dropped figcaption")[0] == "dog"
    assert "2 copies" in texts("h4")
    assert "Words" in texts("#step-data .charts figcaption")
    assert "loss" in texts("#step-model figcaption")
    assert "Changed since: model.seed: default → 1" in texts("#step-scores p")
    assert "Change" in texts(".scores th")
    assert all(node.attributes["src"].startswith("data:") for node in tree.css("[src]"))
    assert HOSTILE in texts("figcaption")
    logged = project.mlflow().client.list_artifacts(project.result.run_id)
    assert "report.html" in [artifact.path for artifact in logged]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_a_caption_stays_text(project):
    project.captioned([HOSTILE])
    project.curate()
    page = Path(pipeline.report(project.file))
    # Without the page's policy, so that it is the escaping that is tested.
    page.write_text(page.read_text().replace("Content-Security-Policy", "none"))
    options = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    command = ["chromium", *options, f"--user-data-dir={project.folder}/browser", page.as_uri()]
    tree = LexborHTMLParser(subprocess.run(command, capture_output=True, check=True).stdout)
    assert tree.css_first("figcaption").text() == HOSTILE
    assert tree.css_first("title").text().endswith("Shardmill")
    assert not tree.css("script, [onerror]")


def test_a_failed_run_is_reported_with_its_error(project):
    project.captioned([FINE])
    project.define(
        raw={"stage": "ingest", "source": "photos"},
        data={"stage": "curate", "from": "raw", "min_words": 20},
        more={"stage": "curate", "from": "data"},
    )
    with pytest.raises(pipeline.SettingsError, match="no finished run"):
        pipeline.report(project.file)
    project.run(expect_ok=False)
    text = Path(pipeline.report(project.file, output=project.folder)).read_text()
    assert "min_words (20) dropped all" in text
    assert "a step that it needs failed" in text
