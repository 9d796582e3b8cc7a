"""Sorts a crawl's source into archives, pages and the images saved beside them."""

import posixpath
from collections.abc import Sequence

from cluster.listing import MISSING, File, look_up
from cluster.storage import is_local
from stages.errors import SettingsError
from stages.sources.files import IMAGE_SUFFIXES, open_text, suffix

ARCHIVE_SUFFIXES = {"warc", "wat"}
PAGE_SUFFIXES = {"html", "htm", "xhtml"}


def is_page(file: File) -> bool:
    return suffix(file.name) in PAGE_SUFFIXES


def crawl_files(files: Sequence[File], paths_base: str | None) -> dict[str, list[File]]:
    documents = [file for file in files if suffix(file.name) in ARCHIVE_SUFFIXES | PAGE_SUFFIXES]
    if not documents:
        lists = [file for file in files if suffix(file.name) in ("paths", "txt")]
        documents = [named for file in lists for named in _listed_in(file, paths_base)]
    if not documents:
        message = f"There is no WARC, WAT, HTML or paths file here, only such as {files[0].name}."
        raise SettingsError(message, "source")
    saved = [file for file in files if suffix(file.name) in IMAGE_SUFFIXES]
    return {"source": documents, "images": saved if any(map(is_page, documents)) else []}


def _listed_in(paths: File, base: str | None) -> list[File]:
    with open_text(paths) as text:
        names = list(dict.fromkeys(filter(None, map(str.strip, text))))
    for name in names:
        if suffix(name) not in ARCHIVE_SUFFIXES:
            raise SettingsError(
                f"{paths.name} lists {name[:100]!r}, which is no WARC or WAT.", "source"
            )
    folder = base or posixpath.dirname(paths.url)
    urls = {name: name if "://" in name else posixpath.join(folder, name) for name in names}
    # Published archives never change, so a remote one is known by its path, without a request.
    remote = [
        File(name, url, 0, "", f"path:{name}") for name, url in urls.items() if not is_local(url)
    ]
    local = look_up({name: url for name, url in urls.items() if is_local(url)})
    for file in local:
        if file.size == MISSING:
            raise SettingsError(
                f"{file.url} does not exist; say where the paths start with paths_base.", "source"
            )
    return sorted(local + remote)
