"""Serves MLflow's UI on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from cluster.errors import Failure
from pipeline.leases import close_abandoned_runs
from pipeline.loading import Overrides, load
from pipeline.quiet import MLFLOW_ENVIRONMENT, redact
from stages.errors import SettingsError

HOST = "127.0.0.1"
USUAL_PORT = 5000


@contextmanager
def ui(
    file: str | os.PathLike[str], *, overrides: Overrides | None = None, port: int | None = None
) -> Iterator[str]:
    """Gives the address of the pipeline's runs, served for as long as the block lasts."""
    from pipeline.experiment import Experiment

    pipeline = load(file, overrides)
    close_abandoned_runs(pipeline)
    page = f"#/experiments/{Experiment.open(pipeline).id}/runs?workflowType=machine_learning"
    if pipeline.tracking_uri.startswith("http"):
        yield f"{redact(pipeline.tracking_uri).rstrip('/')}/{page}"
        return
    port = _free_port(port)
    environment = MLFLOW_ENVIRONMENT | dict(os.environ)
    environment |= {"MLFLOW_BACKEND_STORE_URI": pipeline.tracking_uri}
    environment |= {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        HOST,
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        server = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        try:
            while not _answers(port):
                if server.poll() is not None:
                    log.seek(0)
                    raise Failure(f"MLflow's server stopped:\n{redact(log.read()[-2000:])}")
                time.sleep(0.1)
            yield f"http://{HOST}:{port}/{page}"
        finally:
            _stop(server.pid)
            server.wait()


def _free_port(wanted: int | None) -> int:
    for port in [USUAL_PORT, 0] if wanted is None else [wanted]:
        with suppress(OSError, OverflowError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise SettingsError(f"Port {wanted} cannot be used; choose another with --port.")


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _stop(pid: int) -> None:
    """With its children: MLflow's command starts the real server and does not pass signals on."""
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
