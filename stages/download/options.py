"""img2dataset's flags, and what they mean in our settings."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stages.fetch.settings import OPT_OUTS, FetchSettings
from stages.hashing import digest
from stages.images.settings import PixelSettings, SizeLimits
from stages.settings import Location, Settings, Words

Hash = Literal["md5", "sha256", "sha512"]
Interpolation = Annotated[
    Literal["nearest", "linear", "bilinear", "cubic", "bicubic", "area", "lanczos", "lanczos4"],
    BeforeValidator(lambda name: str(name).lower()),
]
FILTERS = {"nearest": "nearest", "linear": "bilinear", "bilinear": "bilinear"}
FILTERS |= {"cubic": "catmull_rom", "bicubic": "catmull_rom", "area": "catmull_rom"}
OWN_COLUMNS = {
    "key",
    "caption",
    "url",
    "status",
    "error_message",
    "exif",
    "md5",
    "sha256",
    "sha512",
}
OWN_COLUMNS |= {"width", "height", "original_width", "original_height"}
LISTS = ("save_additional_columns", "verify_hash", "disallowed_header_directives", "allow_hosts")
NOT_OFFERED = {
    "tfrecord": "tfrecord is not offered; use webdataset, parquet or files",
    "pyspark": "Spark is not offered; leave it out for this machine, or use ray for a cluster",
}


class DownloadOptions(Settings):
    """In the order of img2dataset's own arguments, then ours."""

    url_list: Location
    image_size: int = Field(256, ge=1, le=8192)
    output_folder: Location = Field(Location("images"), validate_default=True)
    processes_count: int | None = Field(None, ge=1)
    resize_mode: Literal["no", "border", "keep_ratio", "keep_ratio_largest", "center_crop"] = (
        "border"
    )
    resize_only_if_bigger: bool = False
    upscale_interpolation: Interpolation = "lanczos"
    downscale_interpolation: Interpolation = "area"
    encode_quality: int | None = Field(None, ge=0, le=100)
    encode_format: Literal["jpg", "png", "webp"] = "jpg"
    skip_reencode: bool = False
    output_format: Literal["files", "webdataset", "parquet", "dummy"] = "files"
    input_format: str | None = Field(None, pattern=r"^((txt|csv|tsv|json|jsonl)(\.gz)?|parquet)$")
    url_col: str | None = None
    caption_col: str | None = None
    bbox_col: str | None = None
    thread_count: int | None = Field(None, ge=1, le=10_000)
    number_sample_per_shard: int = Field(10_000, ge=1, le=10_000_000)
    extract_exif: bool = True
    save_additional_columns: Words = ()
    timeout: float = Field(10, gt=0, le=3600)
    enable_wandb: bool = False
    wandb_project: str = "img2dataset"
    oom_shard_count: int = Field(5, ge=1, le=20)
    compute_hash: Hash | None = "sha256"
    verify_hash: tuple[str, Hash] | None = None
    distributor: Literal["multiprocessing", "ray"] = "multiprocessing"
    subjob_size: int = 1000
    retries: int | None = Field(None, ge=0, le=100)
    disable_all_reencoding: bool = False
    min_image_size: int = Field(0, ge=0)
    max_image_area: float = Field(math.inf, gt=0, allow_inf_nan=True)
    max_aspect_ratio: float = Field(math.inf, gt=0, allow_inf_nan=True)
    incremental_mode: Literal["incremental", "overwrite", "extend"] = "incremental"
    max_shard_retry: int = 1
    user_agent_token: str | None = Field(None, pattern=r"^[ -~]+$")
    disallowed_header_directives: Words = OPT_OUTS
    ignore_ssl_certificate: bool = False
    allow_hosts: Words = ()
    per_host: int | None = Field(None, ge=1)
    robots_txt: bool = True
    max_bytes: int | None = Field(None, ge=1, le=1 << 30)

    @field_validator("output_format", "distributor", mode="before")
    @classmethod
    def _is_offered(cls, choice: object) -> object:
        if str(choice) in NOT_OFFERED:
            raise ValueError(NOT_OFFERED[str(choice)])
        return choice

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for name in OWN_COLUMNS.intersection(self.save_additional_columns):
            raise ValueError(
                f"the output has its own column {name}; leave it out of save_additional_columns"
            )
        if self.encode_format == "png" and (self.encode_quality or 0) > 9:
            raise ValueError("for png, encode_quality is a compression level from 0 to 9")
        if self.bbox_col and self.disable_all_reencoding:
            raise ValueError(
                "bbox_col cannot blur images that disable_all_reencoding leaves as they are"
            )
        return self

    @property
    def fetching(self) -> FetchSettings:
        given = {
            "timeout": self.timeout,
            "retries": self.retries,
            "connections": self.thread_count,
            "user_agent_token": self.user_agent_token,
            "opt_outs": self.disallowed_header_directives,
            "verify_tls": not self.ignore_ssl_certificate,
            **self.model_dump(include={"allow_hosts", "per_host", "robots_txt", "max_bytes"}),
        }
        return FetchSettings.model_validate({k: v for k, v in given.items() if v is not None})

    @property
    def pixels(self) -> PixelSettings:
        shared = {"image_size", "resize_mode", "resize_only_if_bigger", "encode_format"}
        quality = self.encode_quality
        return PixelSettings.model_validate(
            self.model_dump(include=shared)
            | {
                "encode_quality": None
                if self.encode_format == "png" or quality is None
                else max(1, quality),
                "shrink_filter": FILTERS.get(self.downscale_interpolation, "lanczos3"),
                "enlarge_filter": FILTERS.get(self.upscale_interpolation, "lanczos3"),
            }
        )

    @property
    def limits(self) -> SizeLimits:
        limits = self.model_dump(include=set(SizeLimits.model_fields))
        return SizeLimits.model_validate({k: v for k, v in limits.items() if v != math.inf})

    @property
    def copied_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.save_additional_columns, *filter(None, [self.bbox_col])]))

    @property
    def shaping_flags(self) -> str:
        """Those that decide what a shard holds, given the same downloads."""
        shaping = {"output_format", "skip_reencode", "disable_all_reencoding", "extract_exif"}
        shaping |= {"compute_hash", "bbox_col", "oom_shard_count", "number_sample_per_shard"}
        return digest(
            [self.pixels.chosen(), self.limits.chosen(), self.model_dump(include=shaping)]
        )

    def shard_name(self, number: int) -> str:
        return f"{number:0{self.oom_shard_count}}"

    def key(self, shard: int, row: int) -> str:
        digits = math.ceil(math.log10(self.number_sample_per_shard))
        return f"{shard * 10**digits + row:0{digits + self.oom_shard_count}}"
