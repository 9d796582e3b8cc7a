"""The `shardmill` command. It exits with 0 if done, 1 if work failed, 2 if the request is wrong."""

import atexit
import gc
import json
import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from cluster.allocator import collect_garbage_less_often
from cluster.errors import Failure
from pipeline.cli import commands, experiments, predicting, production, upkeep  # noqa: F401
from pipeline.cli.app import app
from stages.errors import SettingsError

FAILED, WRONG_REQUEST, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    collect_garbage_less_often()
    atexit.register(gc.freeze)  # Or the last collections visit all of MLflow and Ray.
    try:
        return app(arguments, exit_on_error=False, print_error=False) or 0
    except (SettingsError, CycloptsError) as error:
        message, code = str(error), WRONG_REQUEST
    except (Failure, OSError) as error:
        message, code = str(error), FAILED
    except KeyboardInterrupt:
        message, code = "Stopped. Run it again to go on from here.", INTERRUPTED
    print(message, file=sys.stderr)
    if "--json" in arguments:
        print(json.dumps({"error": message}))
    return code
