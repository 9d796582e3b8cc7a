"""A function in a process of its own, so that a hang or a crash in native code costs one call."""

import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import Any

import psutil

from cluster.allocator import collect_garbage_less_often, keep_freed_memory
from cluster.errors import Failure

WATCH_SECONDS = 0.05


class Stopped(Exception):
    """The call cost the process its life. The next call gets a new one."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class Sandbox:
    """Calls what `maker(*arguments)` returns, where `maker` is named as `module:function`."""

    def __init__(self, maker: str, *arguments: object, seconds: float, gigabytes: float) -> None:
        self._recipe = (sys.path, maker, arguments, seconds)
        self._seconds, self._gigabytes = seconds, gigabytes
        self._child: tuple[psutil.Popen, Connection] | None = None

    def __call__(self, *arguments: object) -> Any:
        process, pipe = self._child = self._child or self._start()
        try:
            pipe.send(arguments)
            while not pipe.poll(WATCH_SECONDS):
                if process.memory_info().rss > self._gigabytes * 1e9:
                    self.close()
                    raise Stopped("out_of_memory", f"it needs over {self._gigabytes:g} GB")
            raised, result = pipe.recv()
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            code = process.wait()
            self.close()
            if code == -signal.SIGALRM:
                raise Stopped("timeout", f"it takes over {self._seconds:g} s") from None
            raise Stopped("crashed", f"its process ended with code {code}") from None
        if raised:
            raise result
        return result

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            pipe.close()
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()

    def _start(self) -> tuple[psutil.Popen, Connection]:
        # Not through multiprocessing, whose child would import the parent's main module and Ray.
        pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            process = psutil.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        try:
            pipe.send(self._recipe)
            fault = pipe.recv()
        except (EOFError, ConnectionError):
            fault = "its process died"
        if fault:
            process.wait()
            raise Failure(f"Cannot start {self._recipe[1]}: {fault}")
        return process, pipe


def _serve(pipe: Connection) -> None:
    keep_freed_memory()
    collect_garbage_less_often()
    try:
        sys.path, maker, arguments, seconds = pipe.recv()
        function: Callable[..., object] = resolve_name(maker)(*arguments)
    except Exception as error:
        return pipe.send(repr(error))
    pipe.send(None)
    while True:
        arguments = pipe.recv()
        # Unhandled, the signal ends the process even inside native code, and with no parent left.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            reply = False, function(*arguments)
        except Exception as error:
            reply = True, error
        signal.setitimer(signal.ITIMER_REAL, 0)
        pipe.send(reply)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
