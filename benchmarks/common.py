"""What the benchmarks share: the data, and a stopwatch for whole commands."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

SHARDMILL = str(Path(sys.executable).with_name("shardmill"))
# Peers get the allocator settings that our workers give themselves.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def data_folder() -> Path:
    return Path(
        os.environ.get("SHARDMILL_DATA") or sys.exit("Set SHARDMILL_DATA: see docs/benchmarks.md.")
    )


class Timing(NamedTuple):
    seconds: float
    peak_megabytes: float
    """Anonymous memory, summed over the process and its children, sampled every second."""
    output: str


def timed(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Timing:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.monotonic(), 0
        process = psutil.Popen(
            list(map(str, command)),
            env={**os.environ, **(environment or {})},
            stdout=output,
            stderr=errors,
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [member.memory_info() for member in (process, *process.children(True))]
                peak = max(peak, sum(memory.rss - memory.shared for memory in family))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(1)
        seconds = time.monotonic() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{command[0]} failed:\n{errors.read()[-4000:]}")
        return Timing(seconds, peak / 1e6, output.read())


def ask_open_clip(python: str, **request: object) -> Any:
    """`python` is the interpreter of the peer's environment."""
    script = Path(__file__).with_name("open_clip_peer.py")
    return json.loads(
        timed(
            [python, script, json.dumps(request, default=str)], KEEP_FREED_MEMORY
        ).output.splitlines()[-1]
    )
