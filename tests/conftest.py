import os
import signal

import pytest
from hypothesis import settings

from cluster.startup import ray_session
from tests.helpers import Project
from tests.web import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_services(tmp_path_factory):
    """One Ray and one MLflow database for all tests that run in this process."""
    folder = tmp_path_factory.mktemp("services")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "MLFLOW_TRACKING"))]:
            patch.delenv(name)
        patch.setenv("MPLCONFIGDIR", str(folder / "matplotlib"))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with ray_session(None):
            yield f"sqlite:///{folder}/mlflow.db"


@pytest.fixture
def project(tmp_path, shared_services):
    return Project(tmp_path / "project", shared_services)


@pytest.fixture
def standalone(tmp_path):
    """A project with every default, for the command to run in a process of its own."""
    return Project(tmp_path / "my prôject [1]", None)


@pytest.fixture
def site():
    with Site() as served:
        yield served
