"""The `curate` stage."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from cluster.listing import File
from stages.curate.conditions import Condition
from stages.curate.functions import Function
from stages.curate.presets import PRESETS
from stages.errors import SettingsError
from stages.images.settings import SizeLimits
from stages.model_source import ModelName, model_source_files
from stages.output import Output
from stages.settings import Location, Reference, Words, as_list
from stages.shards.splits import DEFAULT_SPLITS, SplitName, Splits
from stages.stage import Context, Kind, Stage, files_at


def _as_pairs(value: object) -> object:
    """Pairs keep their order in a step's identity, which a mapping does not."""
    return [(k, v or "") for k, v in value.items()] if isinstance(value, dict) else value


def _can_replace(pair: tuple[str, str]) -> tuple[str, str]:
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        pc.replace_substring_regex(pa.array([""]), *pair)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{pair[0]!r} cannot be used: {error}") from None
    return pair


def _is_a_condition(text: str) -> str:
    Condition.parse(text)
    return text


References = Annotated[tuple[Reference, ...], BeforeValidator(as_list)]
Rewrites = Annotated[
    tuple[Annotated[tuple[str, str], AfterValidator(_can_replace)], ...],
    BeforeValidator(_as_pairs),
    WithJsonSchema({"type": "object"}),
]
Conditions = Annotated[
    tuple[Annotated[str, AfterValidator(_is_a_condition)], ...], BeforeValidator(as_list)
]
Language = Annotated[str, BeforeValidator(str.lower), Field(pattern=r"^[a-z]{2,3}$")]


class Curate(SizeLimits, Stage):
    """Cleans, filters, deduplicates and splits datasets. It writes only an index, unless it is
    asked to shuffle or to make even shards."""

    produces: ClassVar[Kind] = "dataset"
    takes: ClassVar[Mapping[str, Kind]] = {"score_with": "model"}

    from_: References = Field(alias="from", min_length=1)
    """A step, or a list of steps to merge."""
    preset: Literal["datacomp", "align", "coyo"] | None = None
    """`datacomp`, `align` or `coyo`: published values for the settings that you leave out."""
    rewrite: Rewrites = ()
    """Regular expressions (RE2), each with its replacement, applied to captions in order."""
    rewrite_with: Function | None = None
    """Your function from a caption to a caption, as `MODULE:FUNCTION`."""
    mask: Annotated[tuple[Literal["email", "phone"], ...], BeforeValidator(as_list)] = ()
    """`email` and `phone` replace those with `<EMAIL>` and `<PHONE>` in captions."""
    min_bytes: int = Field(0, ge=0)
    """Reject an image whose stored file is smaller."""
    where: Conditions = ()
    """Conditions that a sample must meet, on any column of the index or any kept column."""
    max_captions: int | None = Field(None, ge=1)
    """Reject an image with more captions."""
    min_characters: int = Field(0, ge=0)
    """Drop a shorter caption."""
    max_characters: int | None = Field(None, ge=1)
    """Drop a longer caption."""
    min_words: int = Field(0, ge=0)
    """Drop a caption with fewer words, as white space divides them."""
    max_words: int | None = Field(None, ge=1)
    """Drop a caption with more."""
    drop_file_names: bool = False
    """Drop captions such as `IMG_2041` and `hero-banner.jpg`."""
    drop_boilerplate: bool = False
    """Drop captions such as `Click to enlarge` and `Image 3 of 12`."""
    blocked_words: Words = ()
    """Drop a caption that has one of these words or phrases, in any letter case."""
    blocked_words_file: Location | None = None
    """A file of more, one a line."""
    language: Annotated[tuple[Language, ...], BeforeValidator(as_list)] = ()
    """Drop a caption in any other language than these, such as `[en, de]`. `any` drops none."""
    keep_if: Function | None = None
    """Your function from a sample to whether it stays, as `MODULE:FUNCTION`."""
    max_caption_repeats: int | None = Field(None, ge=1)
    """Drop a caption that more images than this have, over all inputs."""
    vocabulary: int | None = Field(None, ge=1)
    """Drop a caption with a word, or a pair of words, outside this many of the commonest."""
    score_with: ModelName | None = None
    """An image-text model that scores how well each caption fits its image, named as
    `evaluate` names one, such as `hf:google/siglip-base-patch16-224`."""
    min_score: float | None = Field(None, ge=-1, le=1)
    """Drop a caption whose cosine similarity with its image is lower."""
    top_share: float | None = Field(None, gt=0, le=1)
    """Keep this share of the captions that are scored: the best."""
    decontaminate: References = ()
    """Reject the copies and near-copies of these steps' images."""
    dedup: Literal["none", "exact", "near", "pairs"] = "none"
    """Keep the best of each group of copies. `exact` compares bytes, `near` also finds resized
    and recompressed ones, and `pairs` only those of them that have the same caption."""
    sample: float | None = Field(None, gt=0)
    """Keep this share of what is left if below 1, and otherwise this many."""
    splits: Splits | None = None
    """New splits, with all near-copies on one side. By default samples keep their own."""
    split_by: str | None = None
    """A kept column whose equal values also stay in one split."""
    freeze_test: SplitName | None = None
    """A name. The first run stores its `test` split under it, and later runs reuse just that."""
    shuffle: bool = False
    """Copy the samples to new shards, in a random order."""
    shard_size: int | None = Field(None, ge=1, le=1_000_000)
    """Copy the samples to new shards of this many, for each split. With `shuffle`, 10,000."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Of `sample` and `shuffle`."""

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return PRESETS.get(str(given.get("preset")), {}) | given

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for name in ("min_score", "top_share"):
            if getattr(self, name) is not None and not self.score_with:
                raise ValueError(f"{name} needs a model; name one with score_with")
        if self.freeze_test and not {"test"} < set(self.shares or ()):
            raise ValueError("freeze_test needs a split called test, and another")
        if len(set(self.from_)) < len(self.from_):
            raise ValueError("from names a step twice")
        if self.sample and self.sample >= 1 and (self.sample == 1 or self.sample % 1):
            raise ValueError("sample is a share below 1, or a whole number above it")
        return self

    @property
    def shares(self) -> dict[str, float] | None:
        """Of new splits, if it makes any."""
        return self.splits or (DEFAULT_SPLITS if self.split_by or self.freeze_test else None)

    @property
    def rewrites(self) -> bool:
        return bool(self.rewrite or self.rewrite_with or self.mask)

    def source_files(self) -> dict[str, list[File]]:
        files = {setting: files_at(own.file, setting) for setting, own in self.values_of(Function)}
        if self.blocked_words_file:
            files["blocked_words_file"] = files_at(self.blocked_words_file, "blocked_words_file")
        return files | model_source_files("score_with", self.score_with)

    def check_input(self, setting: str, reference: Reference, earlier: Stage) -> None:
        super().check_input(setting, reference, earlier)
        if setting == "decontaminate" and reference in self.from_:
            raise SettingsError(f"{reference} is also in from, so all of it would go.", setting)

    def input_digest(self, reference: Reference, output: Output) -> str:
        return output.whole_index_digest(reference.part)

    def split_names(self) -> list[str] | None:
        return list(self.shares) if self.shares else None

    def stores_shards(self) -> bool:
        return bool(self.shuffle or self.shard_size)

    def run(self, context: Context) -> Output:
        from stages.curate.build import curate

        return curate(context, self)
