import os

import pytest

from cluster.errors import Failure
from cluster.session import Cluster
from cluster.storage import Storage

pytestmark = pytest.mark.usefixtures("shared_services")


def test_items_are_drawn_only_as_tasks_finish():
    drawn = []
    items = (drawn.append(number) or number for number in range(200))
    with Cluster() as cluster:
        results = cluster.map(lambda number: number * 2, items)
        first = next(results)
        assert len(drawn) <= 2 * cluster.resources().cpus
        assert sorted([first, *results]) == list(range(0, 400, 2))


@pytest.mark.parametrize("fault", ["crash", "outage"])
def test_a_task_that_fails_once_is_run_again(tmp_path, fault):
    def flaky(marker):
        if not marker.exists():
            marker.touch()
            if fault == "crash":
                os._exit(1)
            raise ConnectionResetError
        return "done"

    with Cluster() as cluster:
        assert list(cluster.map(flaky, [tmp_path / "tried"])) == ["done"]


def test_a_task_raises_its_own_exception():
    with Cluster() as cluster, pytest.raises(ZeroDivisionError) as raised:
        list(cluster.map(lambda number: 1 / number, [1, 0]))
    assert type(raised.value) is ZeroDivisionError


def test_messages_arrive_before_a_failure_is_raised(tmp_path):
    def work(worker):
        for number in range(3):
            worker.send(number)
        raise Failure("no good")

    received = []
    with Cluster() as cluster, pytest.raises(Failure, match="no good"):
        cluster.run_group(work, 1, received.append, Storage(str(tmp_path)))
    assert received == [0, 1, 2]
