import ctypes
import os
import time
from contextlib import closing

import pytest

from cluster.errors import Failure
from cluster.sandbox import Sandbox, Stopped


def engine(greeting):
    def work(what):
        if what == "hang":
            ctypes.PyDLL(None).sleep(600)  # In native code, holding the interpreter.
        if what == "crash":
            os.abort()
        if what == "swell":
            held = b"x" * (400 << 20)
            time.sleep(len(held))
        if what == "raise":
            raise KeyError(what)
        return greeting, os.getpid()

    return work


@pytest.fixture
def sandbox():
    with closing(
        Sandbox("tests.cluster.test_sandbox:engine", "hi", seconds=3, gigabytes=0.3)
    ) as box:
        yield box


def test_an_exception_comes_back_and_the_process_is_kept(sandbox):
    greeting, process = sandbox("")
    with pytest.raises(KeyError):
        sandbox("raise")
    assert (greeting, process != os.getpid(), sandbox("")[1]) == ("hi", True, process)


@pytest.mark.parametrize(
    ("what", "reason"), [("hang", "timeout"), ("crash", "crashed"), ("swell", "out_of_memory")]
)
def test_a_lost_call_costs_only_itself(sandbox, what, reason):
    with pytest.raises(Stopped, match=reason):
        sandbox(what)
    assert sandbox("")[0] == "hi"


def test_a_function_that_cannot_be_made_is_a_failure_of_the_job():
    with pytest.raises(Failure, match="No module named"):
        Sandbox("absent:engine", seconds=1, gigabytes=1)()
