"""Turns a path, folder, glob, brace pattern or URL into the files that it names."""

import glob
import os
import posixpath
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from braceexpand import braceexpand

from cluster.storage import REMOTE_READERS, filesystem, is_local, is_web_address

CLUTTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}
MISSING = -1


class File(NamedTuple):
    name: str
    """Relative to the source, so that moving the source changes nothing."""
    url: str
    size: int
    stamp: str = ""
    """Changes whenever the content may have."""
    content: str = ""
    """Changes only when the content has. Object stores supply it; other files are hashed."""


def list_files(pattern: str) -> list[File]:
    """The files in name order, less hidden ones. A listing that fails raises OSError."""
    if is_web_address(pattern):  # The web has no listings.
        urls = {posixpath.basename(url.partition("?")[0]): url for url in braceexpand(pattern)}
        for file in (named := look_up(urls)):
            if file.size == MISSING:
                raise FileNotFoundError(f"{file.url} cannot be had")
        return named
    base, rest = _split(pattern)
    if not rest and not _is_folder(base):
        base, rest = posixpath.split(base)
        rest = glob.escape(rest)
        alternatives = [rest]
    else:
        alternatives = list(braceexpand(rest))
    files: dict[str, File] = {}
    for alternative in alternatives:
        found = list((_local if is_local(base) else _remote)(base, alternative))
        if not found and alternative and not glob.has_magic(alternative):
            raise FileNotFoundError(f"{posixpath.join(base, alternative)} does not exist")
        files |= {file.name: file for file in found}
    return [files[name] for name in sorted(files)]


def look_up(urls: dict[str, str]) -> list[File]:
    """Describes files that are known by name and URL. An absent one has the size MISSING."""
    named: Sequence[tuple[str, str]] = list(urls.items())
    if all(map(is_local, urls.values())):
        return [_local_file(name, url) for name, url in named]
    with ThreadPoolExecutor(REMOTE_READERS) as threads:
        return list(threads.map(lambda pair: _any_file(*pair), named))


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part in CLUTTER for part in name.split("/"))


def _split(pattern: str) -> tuple[str, str]:
    """The literal folder, and the pattern below it. A name that exists is always literal."""
    parts = pattern.rstrip("/").split("/")
    for index, part in enumerate(parts):
        if any(mark in part for mark in "*?[{"):
            prefix = "/".join(parts[: index + 1])
            if not (is_local(prefix) and os.path.exists(prefix)):
                return "/".join(parts[:index]), "/".join(parts[index:])
    return "/".join(parts), ""


def _is_folder(url: str) -> bool:
    fs, path = filesystem(url)
    return bool(fs.isdir(path))


def _local(base: str, pattern: str) -> Iterator[File]:
    # Not through fsspec: the standard library lists a large folder several times faster.
    for name in glob.iglob(pattern, root_dir=base, recursive=True) if pattern else [""]:
        path = os.path.join(base, name)
        if os.path.isdir(path):
            yield from _walk(path, name and name + "/", ())
        else:
            yield _local_file(name, path)


def _walk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[File]:
    if (real := os.path.realpath(folder)) in ancestors:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in CLUTTER:
                continue
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", (*ancestors, real))
            else:
                yield _local_file(prefix + entry.name, entry.path)


def _local_file(name: str, path: str) -> File:
    name = name.encode(errors="backslashreplace").decode()
    try:
        status = os.stat(path)
    except PermissionError:
        raise
    except (OSError, ValueError):
        return File(name, path, MISSING)
    if not stat.S_ISREG(status.st_mode):
        return File(name, path, MISSING)
    # The change time catches an edit that put the modification time back.
    return File(name, path, status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}")


def _remote(base: str, pattern: str) -> Iterator[File]:
    fs, folder = filesystem(base)
    matches = fs.glob(f"{folder}/{pattern}", detail=True) if pattern else {folder: {}}
    for match, info in matches.items():
        is_file = info.get("type") == "file"
        for path, details in ({match: info} if is_file else fs.find(match, detail=True)).items():
            name = path.removeprefix(folder).lstrip("/")
            if not is_hidden(name) and not path.endswith("/"):
                yield _remote_file(name, f"{base}/{name}", details)


def _any_file(name: str, url: str) -> File:
    if is_local(url):
        return _local_file(name, url)
    fs, path = filesystem(url)
    try:
        info = fs.info(path)
    except FileNotFoundError:
        return File(name, url, MISSING)
    return _remote_file(name, url, info) if info["type"] == "file" else File(name, url, MISSING)


def _remote_file(name: str, url: str, info: dict[str, Any]) -> File:
    etag = str(info.get("ETag") or info.get("etag") or "").strip('"')
    stamp = str(info.get("LastModified") or info.get("Last-Modified") or info.get("mtime") or "")
    return File(name, url, info["size"] or 0, stamp, etag and f"etag:{etag}")
