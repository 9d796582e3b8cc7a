"""Shardmill from Python. Each command is a thin layer over one of these functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cluster.errors import Failure as Failure
    from pipeline.datasets import dataset as dataset
    from pipeline.demonstration import demo as demo
    from pipeline.downloader import download as download
    from pipeline.exporter import export as export
    from pipeline.models.asking import load_model as load_model
    from pipeline.models.asking import predict as predict
    from pipeline.planner import plan as plan
    from pipeline.production.rolling_back import rollback as rollback
    from pipeline.production.scheduling import schedule as schedule
    from pipeline.production.scheduling import schedule_status as schedule_status
    from pipeline.production.scheduling import tick as tick
    from pipeline.reporting.page import report as report
    from pipeline.results import RunResult as RunResult
    from pipeline.starter.writing import init as init
    from pipeline.sweeps.comparing import compare as compare
    from pipeline.sweeps.reproducing import reproduce as reproduce
    from pipeline.sweeps.sweeping import run as run
    from pipeline.sweeps.sweeping import sweep as sweep
    from pipeline.tracing import lineage as lineage
    from pipeline.upkeep.checking import verify as verify
    from pipeline.upkeep.collecting import gc as gc
    from pipeline.upkeep.forgetting import forget as forget
    from pipeline.upkeep.redoing import reprocess as reprocess
    from pipeline.viewer import ui as ui
    from stages.errors import SettingsError as SettingsError
    from stages.pretrain.loader import Loader as Loader

# Imported on first use, so that the command starts quickly.
_MODULES = {
    "Failure": "cluster.errors",
    "Loader": "stages.pretrain.loader",
    "RunResult": "pipeline.results",
    "SettingsError": "stages.errors",
    "compare": "pipeline.sweeps.comparing",
    "dataset": "pipeline.datasets",
    "demo": "pipeline.demonstration",
    "download": "pipeline.downloader",
    "export": "pipeline.exporter",
    "forget": "pipeline.upkeep.forgetting",
    "gc": "pipeline.upkeep.collecting",
    "init": "pipeline.starter.writing",
    "lineage": "pipeline.tracing",
    "load_model": "pipeline.models.asking",
    "plan": "pipeline.planner",
    "predict": "pipeline.models.asking",
    "report": "pipeline.reporting.page",
    "reprocess": "pipeline.upkeep.redoing",
    "reproduce": "pipeline.sweeps.reproducing",
    "rollback": "pipeline.production.rolling_back",
    "run": "pipeline.sweeps.sweeping",
    "schedule": "pipeline.production.scheduling",
    "schedule_status": "pipeline.production.scheduling",
    "sweep": "pipeline.sweeps.sweeping",
    "tick": "pipeline.production.scheduling",
    "ui": "pipeline.viewer",
    "verify": "pipeline.upkeep.checking",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
