"""Local copies of remote tars, within a bound. The processes of a machine share the folder."""

import os
import shutil
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from cluster.storage import Span, filesystem, read
from stages.hashing import digest_of_text

IN_USE_SECONDS = 60
RECONSIDER_SECONDS = 10
ABANDONED_SECONDS = 1800
DOWNLOADS = 2


class DiskCache:
    """Reading never waits for a copy: until it has arrived, samples are read by byte range.

    A tar that was read lately is never evicted, so data that cannot fit does not churn the cache.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self.folder, self.limit = Path(folder), limit
        self._asked: dict[str, float] = {}
        # By process, since a fork leaves threads behind.
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def read(self, span: Span) -> bytes:
        try:
            return read(span._replace(url=str(self._copy_of(span.url))))
        except FileNotFoundError:
            return read(span)

    def want(self, urls: Iterable[str]) -> None:
        """Marks tars as in use, and starts to copy those that are missing."""
        now = time.monotonic()
        if os.getpid() not in self._threads:
            self._threads[os.getpid()] = ThreadPoolExecutor(DOWNLOADS)
        self._asked = {url: at for url, at in self._asked.items() if now - at < RECONSIDER_SECONDS}
        for url in set(urls) - self._asked.keys():
            self._asked[url] = now
            try:
                os.utime(self._copy_of(url))
            except FileNotFoundError:
                self._threads[os.getpid()].submit(self._fetch, url, now)

    def close(self) -> None:
        if threads := self._threads.pop(os.getpid(), None):
            threads.shutdown(cancel_futures=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _copy_of(self, url: str) -> Path:
        return self.folder / digest_of_text(url)

    def _fetch(self, url: str, asked: float) -> None:
        if time.monotonic() - asked > RECONSIDER_SECONDS:
            return  # If it is still wanted, it has been asked for again.
        copy = self._copy_of(url)
        partial = copy.with_suffix(".partial")
        fs, path = filesystem(url)
        size = fs.size(path)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            if not self._make_room(size, copy) or copy.exists() or partial.exists():
                return
            with partial.open("xb") as file:
                file.truncate(size)  # Claims the room, for the other processes to see.
        try:
            with fs.open(path, "rb") as source, partial.open("r+b") as target:
                shutil.copyfileobj(source, target, 1 << 24)
            partial.replace(copy)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, size: int, wanted: Path) -> bool:
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                idle = time.time() - status.st_mtime
                if path.suffix == ".partial" and idle > ABANDONED_SECONDS:
                    path.unlink()
                elif path.stem != wanted.name and status.st_size:
                    files.append((0 if path.suffix else idle, status.st_size, path))
        excess = sum(taken for _, taken, _ in files) + size - self.limit
        evictable = sorted((file for file in files if file[0] > IN_USE_SECONDS), reverse=True)
        if excess > sum(taken for _, taken, _ in evictable):
            return False
        for _, taken, path in evictable:
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= taken
        return True
