"""Shardmill from Python. Each command is a thin layer over one of these functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.demonstration import demo
    from pipeline.downloader import download
    from pipeline.exporter import export
    from pipeline.planner import PlannedStep, plan
    from pipeline.results import RunResult, StepResult
    from pipeline.runner import reprocess, run
    from pipeline.viewer import ui
    from stages.errors import SettingsError

__all__ = [
    "PlannedStep",
    "RunResult",
    "SettingsError",
    "StepResult",
    "demo",
    "download",
    "export",
    "plan",
    "reprocess",
    "run",
    "ui",
]

# Imported on first use, so that the command starts quickly.
_MODULES = {
    "PlannedStep": "pipeline.planner",
    "RunResult": "pipeline.results",
    "SettingsError": "stages.errors",
    "StepResult": "pipeline.results",
    "demo": "pipeline.demonstration",
    "download": "pipeline.downloader",
    "export": "pipeline.exporter",
    "plan": "pipeline.planner",
    "reprocess": "pipeline.runner",
    "run": "pipeline.runner",
    "ui": "pipeline.viewer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
