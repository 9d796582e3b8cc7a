"""Shardmill from Python. Each command is a thin layer over one of these functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cluster.errors import Failure as Failure
    from pipeline.datasets import dataset as dataset
    from pipeline.demonstration import demo as demo
    from pipeline.downloader import download as download
    from pipeline.exporter import export as export
    from pipeline.planner import plan as plan
    from pipeline.reporting.page import report as report
    from pipeline.results import RunResult as RunResult
    from pipeline.runner import reprocess as reprocess
    from pipeline.runner import run as run
    from pipeline.starter.writing import init as init
    from pipeline.tracing import lineage as lineage
    from pipeline.upkeep.checking import verify as verify
    from pipeline.upkeep.collecting import gc as gc
    from pipeline.upkeep.forgetting import forget as forget
    from pipeline.viewer import ui as ui
    from stages.errors import SettingsError as SettingsError
    from stages.pretrain.loader import Loader as Loader

# Imported on first use, so that the command starts quickly.
_MODULES = {
    "Failure": "cluster.errors",
    "Loader": "stages.pretrain.loader",
    "RunResult": "pipeline.results",
    "SettingsError": "stages.errors",
    "dataset": "pipeline.datasets",
    "demo": "pipeline.demonstration",
    "download": "pipeline.downloader",
    "export": "pipeline.exporter",
    "forget": "pipeline.upkeep.forgetting",
    "gc": "pipeline.upkeep.collecting",
    "init": "pipeline.starter.writing",
    "lineage": "pipeline.tracing",
    "plan": "pipeline.planner",
    "report": "pipeline.reporting.page",
    "reprocess": "pipeline.runner",
    "run": "pipeline.runner",
    "ui": "pipeline.viewer",
    "verify": "pipeline.upkeep.checking",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
