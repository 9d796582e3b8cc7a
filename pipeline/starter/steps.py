"""Chooses the steps that suit the data, each with its reason."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pipeline.starter.looking import Holding

TOWER = {"image_tower": "hf:facebook/dinov2-small", "image_size": 112, "flip": True}
MOST_FOR_A_TOWER, SMALLEST_FOR_A_TOWER, FEWEST_DOCUMENTS = 50_000, 64, 20
FOR_THE_WEB = {"drop_file_names": True, "drop_boilerplate": True, "mask": ["email", "phone"]}
READERS = {
    "captions": ("ingest", "Images with captions."),
    "labels": ("labels", "Images with labels, which become captions."),
    "images": ("ingest", "Images with no text."),
    "crawl": ("crawl", "Pages, whose images' alt-text serves as captions."),
    "documents": ("ocr", "Documents. Each page is stored with its words and regions."),
    "labelled documents": ("ocr", "Documents, in a folder for each class."),
}
OWN_NAMES = ("clean", "clean_rest", "model", "scores", "pages", "page_model", "page_scores")

Named = Mapping[str, Holding]


class Step(NamedTuple):
    why: str
    name: str
    settings: dict[str, object]


def steps_for(named: Named) -> Iterator[Step]:
    def of_kind(*kinds: str) -> Named:
        return {name: own for name, own in named.items() if own.kind in kinds}

    for name, holding in named.items():
        yield from _reading(name, holding)
    if described := of_kind("captions", "labels", "crawl"):
        yield from _learning_from_images(described)
    elif bare := of_kind("images"):
        why = "There is no text to learn from, so this only drops copies."
        yield _step(why, "clean", "curate", list(bare), dedup="near")
    yield from _learning_from_pages(of_kind("labelled documents"))


def _step(why: str, name: str, stage: str, inputs: object, **settings: object) -> Step:
    return Step(why, name, {"stage": stage, "from": inputs} | settings)


def _reading(name: str, holding: Holding) -> Iterator[Step]:
    stage, what = READERS[holding.kind]
    first = f"{name}_links" if stage == "crawl" else name
    yield Step(what, first, {"stage": stage, "source": holding.source})
    if stage == "crawl":
        why = "Fetches the images that the pages do not hold. Many old links are dead."
        yield _step(why, name, "ingest", first, max_rejected=0.95)


def _sides(named: Named) -> tuple[list[str], list[str]]:
    """The steps to learn from, and those that the user has set aside."""
    aside = [name for name, own in named.items() if own.split and "train" not in own.split]
    taught = [name for name in named if name not in aside]
    return (taught, aside) if taught else (aside, [])


def _learning_from_images(named: Named) -> Iterator[Step]:
    taught, aside = _sides(named)
    # A task scores one kind of text, so with both kinds the test set is labelled images.
    divided = [] if aside else [name for name in taught if named[name].kind == "labels"] or taught
    held_out, sources = aside or ["clean.test"], []
    if divided:
        samples = sum(named[name].samples for name in divided)
        share = 0.2 if samples < 1000 else 0.1 if samples < 50_000 else 0.02
        why = "Drops copies, and holds out a test set that shares no picture with the rest."
        yield _cleaning(why, "clean", divided, named, splits={"train": 1 - share, "test": share})
        sources.append("clean.train")
    if rest := [name for name in taught if name not in divided]:
        why = "Drops copies, and whatever is also among the held-out images."
        sources.append("clean_rest" if divided else "clean")
        yield _cleaning(why, sources[-1], rest, named, decontaminate=held_out)
    yield _training([named[name] for name in taught], sources)
    task = "zero_shot" if named[(aside or divided)[0]].kind == "labels" else "retrieval"
    why = "On images that the model has not seen."
    yield _step(why, "scores", "evaluate", held_out[0], model="model", tasks=[task])


def _cleaning(why: str, name: str, inputs: list[str], named: Named, **settings: object) -> Step:
    is_fetched = any(named[own].kind != "labels" and not named[own].side for own in inputs)
    rules = FOR_THE_WEB if is_fetched else {}
    return _step(why, name, "curate", inputs, **rules, dedup="near", **settings)


def _training(holdings: list[Holding], sources: list[str]) -> Step:
    samples = sum(own.samples for own in holdings)
    side = min((own.side for own in holdings if own.side), default=SMALLEST_FOR_A_TOWER)
    minutes = min(10, max(0.25, round(samples / 1000, 1)))
    why, tower = "CoCa from scratch. With a GPU or more time, raise `size` and `minutes`.", {}
    if samples <= MOST_FOR_A_TOWER and side >= SMALLEST_FOR_A_TOWER:
        why, tower = "For so few photos: CoCa on a frozen tower, which is downloaded once.", TOWER
    return _step(why, "model", "pretrain", sources, method="coca", **tower, minutes=minutes)


def _learning_from_pages(named: Named) -> Iterator[Step]:
    taught, aside = _sides(named)
    if sum(named[name].samples for name in taught) < FEWEST_DOCUMENTS:
        return
    why = "Holds out documents. If the folders are not classes, delete this step and the next two."
    if aside:
        yield _step(why, "pages", "curate", taught, decontaminate=aside)
    else:
        yield _step(why, "pages", "curate", taught, splits={"train": 0.75, "test": 0.25})
    train, test = ("pages", aside[0]) if aside else ("pages.train", "pages.test")
    why = "UDoc, on a sentence encoder that is downloaded once."
    yield _step(why, "page_model", "pretrain", train, method="udoc", minutes=2)
    why, task = "Fine-tunes a copy on the classes, and scores it.", "document_classification"
    yield _step(why, "page_scores", "evaluate", test, model="page_model", train=train, tasks=task)
