import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from stages.evaluate.retrieval import retrieval
from stages.evaluate.stage import Evaluate
from stages.evaluate.trial import Trial
from stages.evaluate.zero_shot import zero_shot
from stages.events import Artifact
from tests.helpers import COLOURS, picture


class SeesColour:
    """Embeds an image as its strongest channel, and a text as the colours that it names."""

    config = SimpleNamespace(image_size=32)

    def scale(self):
        return 1

    def embed_images(self, images):
        return F.one_hot(images.float().mean((1, 2)).argmax(1), 3).float()

    def embed_texts(self, texts):
        return F.normalize(
            torch.tensor([[float(text.count(name)) for name in COLOURS] for text in texts])
        )


def trial_of(project, logged, **settings):
    settings = Evaluate.model_validate({"model": "model", "from": "data"} | settings)
    trial = Trial(settings, None, {"data": project.dataset()}, torch.device("cpu"), logged.append)
    trial.model = SeesColour()
    return trial


def test_zero_shot_counts_what_it_should(project):
    project.colours(each=1)
    project.write("photos/red/1.png", picture(5, COLOURS["red"]))
    project.write("photos/red/2.png", picture(6, COLOURS["red"]))
    project.write("photos/green/mislaid.png", picture(7, COLOURS["blue"]))
    project.build("labels", "photos")
    logged = []
    scores = zero_shot(trial_of(project, logged))
    assert scores == pytest.approx({"top1": 5 / 6, "top5": 1, "mean_per_class": 2.5 / 3})
    files = {event.name: event.data for event in logged if isinstance(event, Artifact)}
    confusion = json.loads(files["zero_shot/confusion.json"])
    assert confusion["green"] == {"recall": 0.5, "predicted": {"green": 1, "blue": 1}}
    assert files["zero_shot/confusion.png"].startswith(b"\x89PNG")


def test_a_class_is_the_mean_of_its_prompts(project):
    project.colours(each=1)
    project.build("labels", "photos")
    trial = trial_of(project, [], prompts=["misleading {}", "{}", "the {}"])

    def embed_texts(texts):
        signs = torch.tensor([[-1.0 if "misleading" in text else 1.0] for text in texts])
        return signs * SeesColour().embed_texts(texts)

    trial.embed_texts = embed_texts
    assert zero_shot(trial)["top1"] == 1


def test_retrieval_counts_what_it_should(project):
    texts = {"red": "red\nvery red", "green": "green green red\nred red red blue", "blue": "green"}
    for name, text in texts.items():
        project.write(f"data/{name}.png", picture(0, COLOURS[name]))
        project.write(f"data/{name}.txt", text)
    project.build("ingest", "data")
    scores = retrieval(trial_of(project, []))
    assert scores["text_to_image_r1"] == pytest.approx(3 / 5)
    assert scores["image_to_text_r1"] == pytest.approx(1 / 3)
    assert scores["text_to_image_r5"] == scores["image_to_text_r10"] == 1
