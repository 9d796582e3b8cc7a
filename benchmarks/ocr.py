"""The `ocr` stage on scans beside rapidocr and Tesseract, and on PDFs beside bare pypdfium2."""

import argparse
import json
import math
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pypdfium2 as pdfium
import simplejpeg

import pipeline
from benchmarks.common import KEEP_FREED_MEMORY, SHARDMILL, data_folder, timed
from benchmarks.ocr_peer import PEERS
from cluster.allocator import keep_freed_memory
from cluster.listing import list_files
from stages.evaluate.ocr_quality import words_of
from stages.ocr.annotations import read_annotations
from stages.ocr.reader import QUALITY
from stages.ocr.scoring import count_matches, scores_of
from stages.ocr.settings import ReadingSettings
from stages.shards.pages import Word

SCANS = {
    "forms": ("funsd/testing_data/images", "funsd/testing_data/annotations"),
    "receipts": ("receipts/img", "receipts/box"),
}
BORN_DIGITAL = ("multicolumn", "pdflatex-4-pages", "minimal-document", "google-doc-document")
PAGES_PER_TASK = 100


def busy_seconds() -> float:
    """Of the whole machine, since Ray's processes are not all waited for."""
    times = psutil.cpu_times()
    return times.user + times.system + times.nice


def run_stage(source: Path, scratch: Path) -> tuple[Path, float, float]:
    """In a new root. Returns the pipeline file, the seconds and the processor seconds."""
    file = Path(tempfile.mkdtemp(dir=scratch), "p.yaml")
    file.write_text(json.dumps({"steps": {"pages": {"stage": "ocr", "source": str(source)}}}))
    before = busy_seconds()
    return file, timed([SHARDMILL, "run", file]).seconds, busy_seconds() - before


def ask_peer(python: str, peer: str, paths: list[Path]) -> tuple[float, dict[str, list[Word]]]:
    """With a process for each core, as our stage has, since busy cores slow each other."""
    cores, script = os.cpu_count() or 1, Path(__file__).with_name("ocr_peer.py")
    commands = [[python, script, peer, *paths[core::cores]] for core in range(cores)]
    with ThreadPoolExecutor(cores) as threads:
        timings = threads.map(partial(timed, environment=KEEP_FREED_MEMORY), commands)
    replies = [json.loads(timing.output.splitlines()[-1]) for timing in timings]
    pages = (page for reply in replies for page in reply["pages"].items())
    words = {name: [Word(*word) for word in own] for name, own in pages}
    return sum(reply["seconds"] for reply in replies), words


def scans(scratch: Path, python: str, peers: list[str]) -> None:
    (blank := scratch / "start").mkdir()
    for path in sorted(data_folder().glob("pdfs/py-pdf/imagemagick-*Decode.pdf")):
        shutil.copy(path, blank)  # Enough to load every engine, with next to nothing to read.
    start_up = min(run_stage(blank, scratch)[2] for _ in range(4))
    print(f"our start-up: {start_up:.1f} processor seconds")
    for name, (images, annotations) in SCANS.items():
        paths = sorted((data_folder() / images).iterdir())
        truth = {
            Path(file.name).stem: [
                w for region in read_annotations(file, (math.inf,) * 2) for w in region.words
            ]
            for file in list_files(str(data_folder() / annotations))
        }
        file, _, seconds = run_stage(data_folder() / images, scratch)
        ours = {row.source: words_of(row) for row in pipeline.dataset(file, "pages").all_rows()}
        results = {"shardmill": (seconds - start_up, ours)}
        for peer in peers:
            results[peer] = ask_peer(python, peer, paths)
        for tool, (spent, pages) in results.items():
            counts = (count_matches(words, truth[Path(page).stem]) for page, words in pages.items())
            scores = ", ".join(f"{k} {v:.3f}" for k, v in scores_of(sum(counts, Counter())).items())
            ratio = spent / results["shardmill"][0]
            print(f"{name:9}{tool:18}{spent / len(paths):.3f} s a page ({ratio:.2f}x), {scores}")


def bare(task: tuple[Path, range], boxes: bool) -> None:
    """The text and the same picture as ours, which is not even written."""
    path, numbers = task
    document = pdfium.PdfDocument(path)
    for page in map(document.__getitem__, numbers):
        text = page.get_textpage()
        words = re.finditer(r"\S+", text.get_text_range())
        for word in words if boxes else ():
            list(map(text.get_rect, range(text.count_rects(word.start(), len(word[0])))))
        scale = ReadingSettings().image_size / max(page.get_size())
        pixels = page.render(scale, rev_byteorder=True, prefer_bgrx=True).to_numpy()
        simplejpeg.encode_jpeg(pixels, QUALITY, "RGBX", "420", fastdct=False)


def born_digital(scratch: Path, pages: int) -> None:
    """Half of the pages are in one PDF, and half in PDFs of one to four pages."""
    (folder := scratch / "pdfs").mkdir()
    sources = [data_folder() / f"pdfs/py-pdf/{name}.pdf" for name in BORN_DIGITAL]
    documents, long = list(map(pdfium.PdfDocument, sources)), pdfium.PdfDocument.new()
    copies = pages // 2 // sum(map(len, documents))
    for source, document in zip(sources, documents, strict=True):
        long.import_pages(document, list(range(len(document))) * copies)
        for copy in range(copies):
            shutil.copy(source, folder / f"{copy}-{source.name}")
    long.save(folder / "long.pdf")
    counts = {path: len(pdfium.PdfDocument(path)) for path in folder.iterdir()}
    tasks = [
        (path, range(count)[start : start + PAGES_PER_TASK])
        for path, count in counts.items()
        for start in range(0, count, PAGES_PER_TASK)
    ]
    _, ours, _ = run_stage(folder, scratch)
    print(f"{sum(counts.values()):,} pages: ours {ours:.1f} s")
    for boxes in (True, False):
        started = time.monotonic()
        with ProcessPoolExecutor(os.cpu_count(), initializer=keep_freed_memory) as pool:
            list(pool.map(partial(bare, boxes=boxes), tasks, chunksize=4))
        floor = time.monotonic() - started
        print(f"pypdfium2, {'with' if boxes else 'no'} boxes: {floor:.1f} s ({ours / floor:.2f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", help="the Python of an environment with rapidocr and its runtimes"
    )
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--pages", type=int, default=8000, help="of born-digital PDFs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.peer:
            scans(Path(scratch), options.peer, options.peers)
        if options.pages:
            born_digital(Path(scratch), options.pages)


if __name__ == "__main__":
    main()
