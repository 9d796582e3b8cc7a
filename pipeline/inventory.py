"""Lists a step's outside files with their content hashes, reading only those that changed."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cluster.listing import MISSING, File
from cluster.storage import open_stream
from pipeline.spec import Pipeline, Step
from stages.batching import batched
from stages.errors import SettingsError
from stages.hashing import digest
from stages.settings import Location

Files = dict[str, list[File]]
SMALL_FILE = 1 << 16


def list_sources(pipeline: Pipeline, step: Step) -> Files:
    try:
        return step.stage.source_files()
    except SettingsError as error:
        raise pipeline.locate(step.name, error) from None
    except Exception as error:  # Each store fails in its own way, and none of them means "empty".
        message = f"cannot read its source: {str(error) or repr(error)}"
        raise pipeline.locate(step.name, SettingsError(message, "source")) from error


def with_contents(pipeline: Pipeline, step: Step, files: Files, remember: bool) -> Files:
    locations = [location for _, location in step.stage.values_of(Location)]
    hashed = {}
    for setting, listed in files.items():
        path = f"hashes/{digest([locations, setting])}.json"
        known: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, ValueError):  # It is only a cache.
            known = json.loads(pipeline.storage.read(path))
        unhashed = [file for file in listed if not file.content]
        if stale := [
            f for f in unhashed if not f.stamp or known.get(f.name, [""])[0] != _version(f)
        ]:
            known |= {
                f.name: [_version(f), h] for f, h in zip(stale, _hash_all(stale), strict=True)
            }
            if remember and any(file.stamp for file in stale):
                current = {file.name: known[file.name] for file in unhashed}
                pipeline.storage.write(path, json.dumps(current).encode())
        hashed[setting] = [f if f.content else File(*f[:-1], known[f.name][1]) for f in listed]
    return hashed


def _version(file: File) -> str:
    return f"{file.size}:{file.stamp}"


def _hash_all(files: Sequence[File]) -> list[str]:
    # With small local files, threads would only queue for the interpreter.
    if sum(file.size for file in files) < SMALL_FILE * len(files) and "://" not in files[0].url:
        return list(map(_hash, files))
    with ThreadPoolExecutor() as threads:
        return [content for batch in batched(files, 1000) for content in threads.map(_hash, batch)]


def _hash(file: File) -> str:
    if file.size == MISSING:
        return "missing"
    hasher = hashlib.sha256()
    try:
        with open_stream(file.url) as stream:
            while chunk := stream.read(SMALL_FILE if file.size < SMALL_FILE else 1 << 22):
                hasher.update(chunk)
    except (FileNotFoundError, PermissionError):
        return "unreadable"  # The stage rejects that sample, and says why.
    return f"sha256:{hasher.hexdigest()}"
