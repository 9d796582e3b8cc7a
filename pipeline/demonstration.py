"""A small whole pipeline on scikit-learn's handwritten digits, with nothing to download."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pipeline.results import RunResult
from pipeline.sweeps.sweeping import run
from stages.batching import batched
from stages.errors import SettingsError

DEFAULT_FOLDER = "shardmill-demo"
FILE_NAME = "digits.yaml"
USUAL_PORT = 8731
IMAGES_PER_PAGE = 60
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
ALT_TEXTS = ("the digit {}", "a handwritten {}", "{}, written in pen", "scan of the number {}")
PIPELINE = """\
name: digits
steps:
  links:    {stage: crawl, source: pages}
  web:      {stage: ingest, from: links, allow_hosts: [127.0.0.1]}
  labelled: {stage: labels, source: labelled/train}
  held_out: {stage: labels, source: labelled/test}
  model:    {stage: pretrain, method: coca, from: [web, labelled], max_steps: 300, batch_size: 128}
  scores:   {stage: evaluate, model: model, from: held_out, tasks: [zero_shot]}
  papers:   {stage: ocr, source: papers}
"""
TITLE = "How the digits were collected"
COLUMNS = (
    ("Each writer filled in a form, and", "every digit on it was then shrunk", "to a tiny grid."),
    ("Some forms were scanned askew or", "upside down. Pages are stored", "upright all the same."),
)


def demo(folder: str | os.PathLike[str] = DEFAULT_FOLDER, *, quiet: bool = False) -> RunResult:
    """Writes the example's data and pipeline file into a folder, and runs it."""
    home = Path(folder).absolute()
    if home.is_file() or (
        home.exists() and any(home.iterdir()) and not (home / FILE_NAME).exists()
    ):
        raise SettingsError(f"{folder} is not an empty folder; name another for the demo.")
    home.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), (home / FILE_NAME).open("x") as file:  # Keep the user's edits.
        file.write(PIPELINE)
    with _serving(home / "site") as site:
        _write_data(home, site)
        _write_papers(home / "papers")
        return run(home / FILE_NAME, quiet=quiet)


def _write_data(home: Path, site: str) -> None:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits, choose = load_digits(), random.Random(0).choice
    pairs = []
    for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        # Of every five images: two on the web, two labelled, and one held out.
        if number % 5 < 2:
            path = home / f"site/{number}.png"
            pairs.append((f"{site}/{path.name}", choose(ALT_TEXTS).format(NAMES[digit])))
        else:
            path = (
                home
                / f"labelled/{'test' if number % 5 == 4 else 'train'}/{NAMES[digit]}/{number}.png"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((255 - ink * 255 / 16).astype("uint8"))
        image.resize((32, 32), Image.Resampling.BICUBIC).save(path)
    pairs.append((f"{site}/gone.png", "a dead link, as every list has"))
    (home / "pages").mkdir(exist_ok=True)
    for number, shown in enumerate(batched(pairs, IMAGES_PER_PAGE), 1):
        tags = "".join(f'<img src="{url}" alt="{alt}">\n' for url, alt in shown)
        (home / f"pages/{number}.html").write_text(f"<!doctype html><title>Digits</title>\n{tags}")


def _write_papers(folder: Path) -> None:
    """One page, scanned three ways."""
    from PIL import Image, ImageDraw

    page = Image.new("L", (1100, 700), 255)
    draw = ImageDraw.Draw(page)
    draw.text((550, 100), TITLE, 0, anchor="mm", font_size=44)
    for left, column in zip((90, 590), COLUMNS, strict=True):
        draw.text((left, 190), "\n".join(column), 0, spacing=10, font_size=26)
    folder.mkdir(exist_ok=True)
    askew, turned = (
        page.rotate(angle, Image.Resampling.BICUBIC, fillcolor=255) for angle in (3, 180)
    )
    page.save(folder / "level.png")
    askew.save(folder / "askew.tiff", save_all=True, append_images=[turned])


class _SilentHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *arguments: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def _serving(folder: Path) -> Iterator[str]:
    handler = partial(_SilentHandler, directory=str(folder))
    try:
        server = _Server(("127.0.0.1", USUAL_PORT), handler)  # The same URLs let a rerun reuse.
    except OSError:
        server = _Server(("127.0.0.1", 0), handler)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
