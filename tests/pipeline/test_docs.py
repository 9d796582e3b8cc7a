import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from pipeline.loading import load
from pipeline.reference import json_schema, settings_page

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
SHOWN = [
    text for page in PAGES for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)
]
EXAMPLES = [path.read_text() for path in sorted(REPOSITORY.glob("examples/*.yaml"))]


def test_the_generated_pages_are_current():
    assert (REPOSITORY / "docs/settings.md").read_text() == settings_page(), "Run `make docs`."
    assert (REPOSITORY / "docs/pipeline.schema.json").read_text() == json_schema()


@pytest.mark.parametrize("text", [*EXAMPLES, *SHOWN], ids=lambda text: text[:20])
def test_every_example_is_a_valid_pipeline(text, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_DATA", str(tmp_path))
    (tmp_path / "p.yaml").write_text(text)
    assert list(load(tmp_path / "p.yaml").steps) == list(yaml.safe_load(text)["steps"])
    jsonschema.validate(yaml.safe_load(text), json.loads(json_schema()))


def test_the_schema_catches_a_wrong_key():
    wrong = {"steps": {"a": {"stage": "ingest", "source": "x", "imagesize": 9}}}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong, json.loads(json_schema()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
