import hashlib
import io
import json
import shlex
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

import pipeline
from cluster.errors import Failure
from pipeline.cli import main
from pipeline.cli.fire_flags import parse_flags
from stages.download.options import LISTS, DownloadOptions
from stages.errors import SettingsError
from tests.helpers import picture
from tests.web import reply

SIZES = ["width", "height", "original_width", "original_height"]


@pytest.fixture
def download(project, site):
    def call(paths, **flags):
        lines = [f"{site.url(path)},text {number},{number}" for number, path in enumerate(paths)]
        urls = project.write("urls.csv", "\n".join(["url,TEXT,score", *lines]))
        flags = {
            "output_folder": project.folder / "out",
            "allow_hosts": ["127.0.0.1"],
            "retries": 0,
        } | flags
        return pipeline.download(urls, quiet=True, **flags)

    return call


def listing(project):
    return sorted(
        str(path.relative_to(project.folder / "out")) for path in project.folder.glob("out/**/*.*")
    )


def test_the_webdataset_layout(project, site, download):
    site.routes = {
        "page": reply(200, b"<html>"),
        "private": reply(200, picture(), {"X-Robots-Tag": "noai"}),
    }
    paths = ["0.png", "gone", "page", "private", *(f"{n}.png" for n in range(8))]
    flags = {
        "caption_col": "TEXT",
        "save_additional_columns": ["score"],
        "number_sample_per_shard": 10,
    }
    download(paths, output_format="webdataset", image_size=64, **flags)
    out = project.folder / "out"
    assert listing(project) == [
        f"0000{n}{end}" for n in (0, 1) for end in (".parquet", ".tar", "_stats.json")
    ]
    assert (out / "__len__").read_text() == "9\n"

    table = pq.read_table(out / "00000.parquet").sort_by("key")
    assert table.column_names == [
        "score",
        "caption",
        "url",
        "key",
        "status",
        "error_message",
        *SIZES,
        "exif",
        "sha256",
    ]
    assert (table["score"].type, table["width"].type) == (pa.int64(), pa.int32())
    assert [(row["key"], row["status"], row["error_message"]) for row in table.to_pylist()[:4]] == [
        ("000000", "success", None),
        ("000001", "failed_to_download", "HTTP Error 404: Not Found"),
        ("000002", "failed_to_resize", "Image decoding error"),
        ("000003", "failed_to_download", "Use of image disallowed by X-Robots-Tag directive"),
    ]
    stats = json.loads((out / "00000_stats.json").read_text())
    assert [
        stats[key] for key in ("count", "successes", "failed_to_download", "failed_to_resize")
    ] == [10, 7, 2, 1]
    assert stats["status_dict"]["success"] == 7

    with tarfile.open(out / "00001.tar") as tar:
        assert sorted(tar.getnames()) == [
            f"00001{n}.{end}" for n in (0, 1) for end in ("jpg", "json", "txt")
        ]
        assert tar.extractfile("000011.txt").read() == b"text 11"
        assert Image.open(tar.extractfile("000011.jpg")).size == (64, 64)
        fields = json.load(tar.extractfile("000011.json"))
    assert list(fields) == table.column_names
    assert fields["sha256"] == hashlib.sha256(picture(7)).hexdigest()


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (
            "files",
            ["00000.parquet", "00000/000000000.json", "00000/000000000.webp", "00000_stats.json"],
        ),
        ("parquet", ["00000.parquet", "00000_stats.json"]),
        ("dummy", ["00000_stats.json"]),
    ],
)
def test_the_other_layouts(project, download, layout, expected):
    download(
        ["0.png"],
        output_format=layout,
        encode_format="webp",
        resize_mode="keep_ratio",
        image_size=16,
    )
    assert listing(project) == expected
    if layout == "parquet":
        (row,) = pq.read_table(project.folder / "out/00000.parquet").to_pylist()
        assert Image.open(io.BytesIO(row["webp"])).size == (20, 16)


def test_a_rerun_redoes_only_shards_that_changed_or_met_an_outage(project, site, download):
    site.routes = dict.fromkeys(["4.png", "5.png"], reply(503))
    paths = [f"{n}.png" for n in range(6)]
    download(paths, number_sample_per_shard=2)
    site.routes, site.log = {}, []
    result = download(["9.png", *paths[1:]], number_sample_per_shard=2)
    assert (result.successes, result.shards_reused) == (6, 1)
    assert set(site.requests) == {"9.png", "1.png", "4.png", "5.png"}

    download(["7.png"], number_sample_per_shard=2, incremental_mode="extend")
    assert "00003/000030.jpg" in listing(project)
    project.write("out/notes.txt", "mine")
    download(["7.png"], output_format="dummy", incremental_mode="overwrite")
    assert listing(project) == ["00000_stats.json", "notes.txt"]


def test_tags_are_kept_only_on_request_and_the_metadata_has_no_location(project, site, download):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "Acme"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "SECRET"
    site.routes = {"a": reply(200, photo := picture(format="JPEG", exif=exif))}
    stored = project.folder / "out/00000/000000000.jpg"
    download(["a"], resize_mode="no")
    assert b"SECRET" not in stored.read_bytes()
    assert json.loads(json.loads(stored.with_suffix(".json").read_text())["exif"]) == {
        "Image Make": "Acme"
    }
    for flag in ("skip_reencode", "disable_all_reencoding"):
        download(["a"], resize_mode="no", **{flag: True})
        assert stored.read_bytes() == photo


def test_a_datacomp_recipe_through_the_command(project, site, capsys):
    md5 = [hashlib.md5(picture(1)).hexdigest()] * 2
    table = {
        "uid": ["a", "b"],
        "url": [site.url("1.png"), site.url("2.png")],
        "text": ["one", None],
    }
    (project.folder / "meta").mkdir()
    pq.write_table(
        pa.table(table | {"md5": md5, "faces": [[[0.0, 0.0, 0.5, 0.5]], []]}),
        project.folder / "meta/0.parquet",
    )
    recipe = """--input_format parquet --url_col url --caption_col text --output_format=webdataset
        --processes_count 16 --thread_count 128 --image_size 512 --resize_only_if_bigger=True
        --resize_mode="keep_ratio_largest" --skip_reencode=True --save_additional_columns ["uid"]
        --enable_wandb True --oom_shard_count 8 --bbox_col faces --verify_hash ["md5","md5"]
        --compute_hash md5 --user_agent_token None --allow_hosts 127.0.0.0/8 --json"""
    places = ["--url_list", f"{project.folder}/meta", "--output_folder", f"{project.folder}/out"]
    assert main(["download", *places, *recipe.split()]) == 0
    assert json.loads(capsys.readouterr().out)["reasons"] == {"hash_mismatch": 1}
    names = pq.read_schema(project.folder / "out/00000000.parquet").names
    assert names == [
        "uid",
        "faces",
        "caption",
        "md5",
        "url",
        "key",
        "status",
        "error_message",
        *SIZES,
        "exif",
    ]


SHARDS = "--output_format webdataset --processes_count 16 --thread_count 64 --enable_wandb True"
LAION = f"{SHARDS} --input_format parquet --url_col URL --caption_col TEXT"
KEEP = '--resize_only_if_bigger=True --resize_mode="keep_ratio" --skip_reencode=True'
SCORES = ["similarity", "hash", "punsafe", "pwatermark"]
CONCEPTUAL = f'{SHARDS} --input_format "tsv" --url_col "url" --caption_col "caption"'
COYO = ["clip_similarity_vitb32", "nsfw_score_opennsfw2", "watermark_score"]
# The datasets that img2dataset's README has recipes for: the list, its flags, the extra columns.
RECIPES = {
    "usage": ("urls.txt", "--thread_count=64 --image_size=256", []),
    "mscoco": (
        "meta/part-0.parquet",
        f"""{LAION} --user_agent_token img2dataset --disallowed_header_directives '["noai"]'""",
        [],
    ),
    "sbu": (
        "columns.json",
        f'{SHARDS} --input_format "json" --url_col "image_urls" --caption_col "captions"',
        [],
    ),
    "cc3m": ("caption-first.tsv", CONCEPTUAL, []),
    "cc12m": ("url-first.tsv", CONCEPTUAL, []),
    "laion400m, laion-face": ("meta", LAION, ["NSFW", "similarity", "LICENSE"]),
    "laion5B, less Spark": (
        "meta",
        f"{LAION} {KEEP} --image_size 384 --number_sample_per_shard 10000 --oom_shard_count 6",
        ["NSFW", "similarity", "LICENSE"],
    ),
    "laion-aesthetic": ("meta", f"{LAION} {KEEP} --output_folder meta", [*SCORES, "aesthetic"]),
    "laion-art, -high-resolution": ("meta", f"{LAION} {KEEP} --image_size 1024", ["LANGUAGE"]),
    "laion-coco": ("meta", f"{LAION} {KEEP}", ["top_caption", "all_captions", "all_similarities"]),
    "coyo": ("meta", f"{LAION} {KEEP} --url_col url --caption_col text", COYO),
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipes_of_img2dataset_run_and_run_again(project, site, monkeypatch, capsys, name):
    url_list, flags, extra = RECIPES[name]
    urls, texts = [site.url("1.png"), site.url("2.png")], ['"Big" cat, 5" tall', "a dog"]
    cells = {"hash": [-(2**63), 7], "all_captions": [["a", "b"], []], "LICENSE": ["?", None]}
    kept = {column: cells.get(column, [0.25, None]) for column in extra}
    named = {"url": urls, "text": texts} if name == "coyo" else {"URL": urls, "TEXT": texts}
    pq.write_table(pa.table(named | kept), project.write("meta/part-0.parquet", b""))
    project.write("urls.txt", "\n".join(urls))
    project.write("columns.json", json.dumps({"image_urls": urls, "captions": texts}))
    rows = list(zip(["url", *urls], ["caption", *texts], strict=True))
    project.write("url-first.tsv", "".join(f"{url}\t{text}\n" for url, text in rows))
    project.write("caption-first.tsv", "".join(f"{text}\t{url}\n" for url, text in rows))
    monkeypatch.chdir(project.folder)
    command = ["download", f"--url_list={url_list}", "--output_folder", "out", *shlex.split(flags)]
    command += ["--save_additional_columns", json.dumps(extra), "--allow_hosts=127.0.0.1", "--json"]
    for reused in (0, 1):
        assert main(command) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["successes"], result["shards_reused"]) == (2, reused)
    (index,) = Path(result["output"]).glob("0*.parquet")
    stored = pq.read_table(index).sort_by("key").to_pydict()
    expected = {"url": urls} | kept | ({} if name == "usage" else {"caption": texts})
    assert {column: stored[column] for column in expected} == expected


def test_a_download_that_gets_nothing_fails_and_says_why(download):
    with pytest.raises(Failure, match=r"2 address_refused.*--allow_hosts"):
        download(["1.png", "2.png"], allow_hosts=[])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"output_format": "tfrecord"}, "tfrecord is not offered"),
        ({"distributor": "pyspark"}, "Spark is not offered"),
        ({"imagesize": 9}, r"Did you mean image_size\?"),
        ({"caption_col": "alt"}, r"with the columns url, TEXT, score\) has no column alt"),
        ({"save_additional_columns": ["width"]}, "has its own column width"),
    ],
)
def test_wrong_flags_are_explained(download, flags, message):
    with pytest.raises(SettingsError, match=message):
        download(["1.png"], **flags)


def test_flags_are_read_as_fire_reads_them():
    tokens = ["a.txt", "64", "--skip-reencode", "--noextract_exif", "--compute_hash=None"]
    tokens += ["--save_additional_columns", "[NSFW, 'a,b']", "--disallowed_header_directives", "[]"]
    assert parse_flags(tokens, list(DownloadOptions.model_fields), LISTS) == {
        "url_list": "a.txt",
        "image_size": "64",
        "skip_reencode": "True",
        "extract_exif": "False",
        "compute_hash": None,
        "save_additional_columns": ["NSFW", "a,b"],
        "disallowed_header_directives": [],
    }


def test_a_rerun_in_an_outage_keeps_what_it_has_and_a_shorter_list_drops_its_tail(
    project, site, download
):
    paths, flags = (
        [f"{n}.png" for n in range(4)],
        {"output_format": "webdataset", "number_sample_per_shard": 2},
    )
    download(paths, **flags)
    before = (project.folder / "out/00000.tar").read_bytes()
    site.routes = {"*": reply(503)}
    with pytest.raises(Failure, match="the earlier one is kept"):
        download(paths, image_size=64, **flags)
    assert download(paths[:2], max_bytes=99_999, **flags).shards_reused == 1
    assert (project.folder / "out/00000.tar").read_bytes() == before
    assert ((project.folder / "out/__len__").read_text(), len(listing(project))) == ("2\n", 3)
