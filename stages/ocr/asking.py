"""Asks a page reader that runs in a process of its own."""

from typing import Any

from cluster.errors import Failure
from cluster.sandbox import Sandbox, Stopped
from stages.errors import Rejected
from stages.ocr.settings import PageLimits, ReadingSettings


def page_sandbox(reading: ReadingSettings, limits: PageLimits) -> Sandbox:
    seconds, gigabytes = limits.page_timeout, limits.page_memory_gb
    return Sandbox("stages.ocr.reader:page_reader", reading, seconds=seconds, gigabytes=gigabytes)


def ask(sandbox: Sandbox, *request: object) -> Any:
    """The answer, or why there is none. Only trouble with the machine or its storage is raised."""
    try:
        return sandbox(*request)
    except Rejected as fault:
        return fault
    except Stopped as stop:
        return Rejected(stop.reason, stop.detail, passing=True)
    except (OSError, ImportError, Failure):
        raise
    except Exception as error:  # pdfium, OpenCV and OpenVINO each fail in their own way.
        return Rejected("unreadable_page", repr(error), passing=True)
