"""Files on any fsspec store, written so that a reader never sees half of one."""

import hashlib
import os
import posixpath
import secrets
import shutil
import tempfile
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec

REMOTE_READERS = 32
WEB_TIMEOUT_SECONDS = 120


class Span(NamedTuple):
    """Bytes of a file: all of it when `size` is None."""

    url: str
    offset: int = 0
    size: int | None = None


@dataclass(frozen=True)
class Stored:
    """A written file. Its path is relative to the root, so that the root can move."""

    path: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


def is_local(url: str) -> bool:
    return "://" not in url


def is_web_address(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def unique_name() -> str:
    return secrets.token_hex(8)


def filesystem(url: str) -> tuple[Any, str]:
    # A cached listing would hide what other processes write.
    fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return fs, path


def open_file(url: str) -> IO[bytes]:
    if is_local(url):
        return open(url, "rb")
    fs, path = filesystem(url)
    return fs.open(path, "rb")


def open_stream(url: str) -> IO[bytes]:
    """For reading once from start to end, which a web server can do without byte ranges."""
    if not is_web_address(url):
        return open_file(url)
    return urllib.request.urlopen(url, timeout=WEB_TIMEOUT_SECONDS)


def read(span: Span) -> bytes:
    if is_local(span.url):
        with open(span.url, "rb", buffering=0) as file:
            file.seek(span.offset)
            return file.readall() if span.size is None else file.read(span.size)
    fs, path = filesystem(span.url)
    if span.size is None:
        return fs.cat_file(path)
    return fs.cat_file(path, start=span.offset, end=span.offset + span.size) if span.size else b""


def read_all(spans: Sequence[Span], read: Callable[[Span], bytes] = read) -> Iterator[bytes]:
    """Yields each span's bytes in order, overlapping a bounded number of remote requests."""
    if all(is_local(span.url) for span in spans):
        yield from map(read, spans)
        return
    with ThreadPoolExecutor(REMOTE_READERS) as threads:
        for start in range(0, len(spans), 8 * REMOTE_READERS):
            yield from threads.map(read, spans[start : start + 8 * REMOTE_READERS])


def _sha256(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


class Draft:
    """A file being written. `stored` describes it once it has been published."""

    stored: Stored

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file


@dataclass(frozen=True)
class Storage:
    """A folder, named by an absolute path or an fsspec URL."""

    root: str

    def url(self, path: str) -> str:
        return posixpath.join(self.root, path)

    def read(self, path: str) -> bytes:
        return read(Span(self.url(path)))

    def write(self, path: str, data: bytes) -> Stored:
        with self.writing(path) as draft:
            draft.file.write(data)
        return draft.stored

    @contextmanager
    def writing(self, path: str, checksum: bool = True) -> Iterator[Draft]:
        """Spools to local disk first, since s3fs commits a partial object on an exception."""
        url = self.url(path)
        with self._spool(url) as spool:
            with spool.open("w+b") as file:
                draft = Draft(file)
                yield draft
                size = file.seek(0, os.SEEK_END)
                file.seek(0)
                draft.stored = Stored(path, size, _sha256(file) if checksum else "")
            if is_local(url):
                spool.replace(url)
            else:
                fs, target = filesystem(url)
                fs.put_file(str(spool), target)

    def create(self, path: str, record: bytes) -> bytes:
        """Writes a record unless one is there already. Returns whichever won."""
        if not record:
            raise ValueError("S3 lets an empty object overwrite, so a record needs content.")
        url = self.url(path)
        try:
            if is_local(url):
                with self._spool(url) as spool, spool.open("wb") as file:
                    file.write(record)
                    file.flush()
                    os.fsync(file.fileno())
                    os.link(spool, url)
            else:
                fs, target = filesystem(url)
                fs.pipe_file(target, record, mode="create")
        except OSError:
            # Stores disagree on the error that the loser gets, so ask whether there is a winner.
            with suppress(FileNotFoundError):
                return self.read(path)
            raise
        return record

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each file directly in a folder, by path in order."""
        fs, target = filesystem(self.url(folder))
        try:
            entries = fs.ls(target, detail=True)
        except FileNotFoundError:
            return {}
        files = (entry for entry in entries if entry["type"] == "file")
        named = ((posixpath.basename(file["name"]), file["size"]) for file in files)
        return {posixpath.join(folder, name): size for name, size in sorted(named)}

    def walk(self, folder: str) -> dict[str, int]:
        """The size of each file at any depth in a folder, by path in order."""
        fs, target = filesystem(self.url(folder))
        found = sorted(fs.find(target, detail=True).items())
        return {folder + name.removeprefix(target): file["size"] for name, file in found}

    def sha256(self, path: str) -> str | None:
        """None if the file is missing."""
        try:
            with open_file(self.url(path)) as stream:
                return _sha256(stream)
        except FileNotFoundError:
            return None

    def exists(self, path: str) -> bool:
        fs, target = filesystem(self.url(path))
        return bool(fs.exists(target))

    def records(self, folder: str) -> list[str]:
        return [path for path in self.sizes(folder) if path.endswith(".json")]

    def damaged(self, files: Sequence[Stored]) -> list[Stored]:
        """Those that are missing or have another size, at the cost of one listing a folder."""
        sizes: dict[str, int] = {}
        for folder in {posixpath.dirname(file.path) for file in files}:
            sizes |= self.sizes(folder)
        return [file for file in files if sizes.get(file.path) != file.size]

    def remove(self, path: str) -> None:
        """Removes a file or a folder, if it is there."""
        url = self.url(path)
        with suppress(FileNotFoundError):
            if not is_local(url):
                fs, target = filesystem(url)
                fs.rm(target, recursive=True)
            elif os.path.isdir(url):  # Not through fsspec, which takes "[a]" in a path for a glob.
                shutil.rmtree(url)
            else:
                os.unlink(url)

    def remove_all(self, paths: Iterable[str]) -> None:
        """In order, so that a record can go before the files that it names."""
        for path in paths:
            self.remove(path)

    def prune(self, folders: Iterable[str]) -> None:
        """Removes the empty folders below these. Object stores have none."""
        for folder in folders if is_local(self.root) else ():
            for path, _, _ in os.walk(self.url(folder), topdown=False):
                with suppress(OSError):
                    os.rmdir(path)

    @staticmethod
    @contextmanager
    def _spool(url: str) -> Iterator[Path]:
        # Beside its target, where publishing it is one atomic rename or link.
        folder = Path(url).parent if is_local(url) else Path(tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        spool = folder / f".{unique_name()}.partial"
        try:
            yield spool
        finally:
            spool.unlink(missing_ok=True)
