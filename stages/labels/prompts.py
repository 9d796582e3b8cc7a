"""Puts class names into sentences."""

import re
from collections.abc import Collection, Sequence
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from stages.hashing import fraction
from stages.labels.names import words_of
from stages.settings import as_list

DEFAULT_PROMPTS = (
    "a photo of a {}.",
    "a photo of the {}.",
    "a picture of a {}.",
    "an image of a {}.",
    "an image showing the {}.",
    "this is a {}.",
)
VOWEL_SOUND = re.compile(
    r"(?!eu|ewe|one\b|once|u[bcfgklrstv][aeiou]|uni(?!m|n|d))[aeiouàáâäèéêíóö]"
    r"|h(our|onest|onou?r|eir)|[fhlmnrsx](\b|\d)|suv|lcd|led\b|mri|8|1[18]\b"
)
PLURAL = re.compile(r"[^aisu']s$|\b(people|children|men|women)$")


def _has_a_slot(prompt: str) -> str:
    prompt = prompt.replace("{c}", "{}").replace("{label}", "{}")
    if "{}" not in prompt:
        raise ValueError(f'"{prompt}" has no {{}}; put one where the name goes')
    return prompt


Prompt = Annotated[str, AfterValidator(_has_a_slot)]
Prompts = Annotated[tuple[Prompt, ...], BeforeValidator(as_list), Field(min_length=1)]


def fill(prompt: str, names: Sequence[str]) -> str:
    """An "a" or "an" before the slot is made to suit the first name."""
    if PLURAL.search(names[0]) and not names[0].endswith("lens"):
        article = ""
    else:
        article = "an " if VOWEL_SOUND.match(names[0]) else "a "

    def slot(match: re.Match[str]) -> str:
        before = article.capitalize() if match[1] == "A" else article if match[1] else ""
        return before + ", ".join(names)

    return re.sub(r"(?:\b([Aa])n? )?\{\}", slot, prompt)


def caption(key: str, classes: Collection[str], prompts: Sequence[str]) -> str:
    """As CoCa does: the names, shuffled, in a sampled prompt. The sample's key is the seed."""
    names = words_of(classes)
    if len(names) > 1:
        names.sort(key=lambda name: fraction(key, f"order:{name}"))
    return fill(prompts[int(fraction(key, "prompt") * len(prompts))], names)
