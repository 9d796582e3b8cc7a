"""`shardmill run` and `shardmill download` beside img2dataset, on the same URLs from nginx."""

import argparse
import io
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.common import KEEP_FREED_MEMORY, SHARDMILL, Timing, data_folder, timed
from benchmarks.web_server import draw_urls, make_pictures, serving

PIPELINE = (
    "steps: {web: {stage: ingest, source: urls.csv, allow_hosts: [127.0.0.0/8], timeout: %d}}"
)
PEER_ENVIRONMENT = KEEP_FREED_MEMORY | {"NO_ALBUMENTATIONS_UPDATE": "1"}
PEER_THREADS = {"mix": 32, "latency": 256, "https": 32}
PSNR_SAMPLES = 400
LEAST_ERROR = 0.65  # 50 dB, or an unchanged copy would count as infinitely good.


def run_tool(
    tool: str, workload: str, folder: Path, options: argparse.Namespace
) -> tuple[Timing, int]:
    """Returns the timing and the number of images stored."""
    if tool == "run":
        (folder / "p.yaml").write_text(PIPELINE % options.timeout)
        timing = timed([SHARDMILL, "run", folder / "p.yaml", "--set", "root=out", "--json"])
        return timing, json.loads(timing.output)["steps"]["web"]["metrics"]["samples"]
    flags = ["--url_list", folder / "urls.csv", "--input_format", "csv", "--caption_col", "caption"]
    flags += [
        "--output_folder",
        folder / "out",
        "--output_format",
        "webdataset",
        "--timeout",
        options.timeout,
    ]
    flags += [
        "--resize_mode",
        "keep_ratio",
        "--resize_only_if_bigger",
        "True",
        "--processes_count",
        os.cpu_count(),
    ]
    flags += ["--extract_exif", "False"]
    if tool == "download":
        timing = timed([SHARDMILL, "download", *flags, "--allow_hosts", "127.0.0.0/8"])
    else:
        flags += ["--thread_count", options.threads or PEER_THREADS[workload]]
        # One shard a process is its best: it waits for the slowest URL at the end of each.
        flags += ["--number_sample_per_shard", options.urls // (os.cpu_count() or 1)]
        timing = timed([options.peer, *flags], PEER_ENVIRONMENT)
    return timing, sum(
        json.loads(path.read_text())["successes"] for path in folder.glob("out/*_stats.json")
    )


def stored_pictures(out: Path) -> Iterator[tuple[str, bytes]]:
    """Each sample's file name on the server, with its stored image."""
    for path in sorted(out.rglob("*.tar")):
        with tarfile.open(path) as tar:
            for member in tar:
                data = tar.extractfile(member).read()  # type: ignore[union-attr]
                if member.name.endswith(".jpg"):
                    image = data
                elif member.name.endswith(".json"):
                    fields = json.loads(data)
                    yield (
                        fields.get("url", fields.get("source")).split("/")[-1].split("?")[0],
                        image,
                    )


def mean_psnr(out: Path, www: Path, urls: list[str]) -> float:
    """Against a full decode and Pillow's Lanczos, over the pictures of the list's first URLs."""
    wanted = [
        name
        for url in urls[:PSNR_SAMPLES]
        if (www / (name := url.split("/")[-1].split("?")[0])).is_file()
    ]
    scores: dict[str, float] = {}
    for name, data in stored_pictures(out):
        if name in wanted and name not in scores:
            stored = Image.open(io.BytesIO(data)).convert("RGB")
            source = ImageOps.exif_transpose(Image.open(www / name)).convert("RGB")
            reference = source.resize(stored.size, Image.Resampling.LANCZOS)
            error = np.mean((np.asarray(stored, float) - np.asarray(reference, float)) ** 2)
            scores[name] = 10 * np.log10(255**2 / max(error, LEAST_ERROR))
        if len(scores) == len(set(wanted)):
            break
    return float(np.mean([scores[name] for name in wanted]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="the img2dataset command, in an environment of its own")
    parser.add_argument(
        "--workloads", nargs="+", default=list(PEER_THREADS), choices=[*PEER_THREADS, "plain"]
    )
    parser.add_argument("--tools", nargs="+", default=["img2dataset", "run", "download"])
    parser.add_argument("--urls", type=int, default=40_000)
    parser.add_argument("--timeout", type=int, default=5, help="for every tool")
    parser.add_argument("--threads", type=int, help="the peer's thread_count, to look for its best")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        kinds = make_pictures(data_folder() / "photos", folder / "www")
        with serving(folder) as certificate:
            os.environ["SSL_CERT_FILE"] = str(certificate)
            for workload in options.workloads:
                urls = draw_urls(workload, kinds, options.urls)
                (folder / "urls.csv").write_text(
                    "url,caption\n" + "".join(f"{url},a photo\n" for url in urls)
                )
                for tool in options.tools:
                    timing, images = run_tool(tool, workload, folder, options)
                    psnr = mean_psnr(folder / "out", folder / "www", urls)
                    print(
                        f"{workload:8} {tool:12} {timing.seconds:6.1f} s "
                        f"{images / timing.seconds:6.0f} images/s "
                        f"{images:7,} stored {timing.peak_megabytes:5.0f} MB {psnr:5.1f} dB",
                        flush=True,
                    )
                    shutil.rmtree(folder / "out")


if __name__ == "__main__":
    main()
