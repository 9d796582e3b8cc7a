"""Worker groups: Ray Train for several workers, and a plain task, which starts sooner, for one."""

import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import ray

from cluster.errors import Failure
from cluster.session import Resources
from cluster.storage import Storage, filesystem, unique_name
from cluster.tasks import RETRIES, Parcel, call, cancelling, result_of
from cluster.worker import Worker

Result = TypeVar("Result")

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Shape:
    workers: int
    cpus: float
    gpus: int
    one_machine: bool

    @classmethod
    def fit(cls, workers: int, resources: Resources, one_machine: bool) -> Self:
        if 0 < resources.gpus < workers:
            raise Failure(f"workers is {workers}, but there are {resources.gpus} GPUs; lower it.")
        share = min(resources.cpus / max(workers, resources.gpus), resources.cpus_per_node)
        # Ray takes whole cores, or a fraction of one.
        cpus = int(share) or 1 / -(-workers // resources.cpus) - 0.001
        return cls(workers, cpus, min(1, resources.gpus), one_machine)

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))


@ray.remote(num_cpus=0)
class Mailbox:
    def __init__(self) -> None:
        self.messages: list[Any] = []

    def put(self, message: Any) -> None:
        self.messages.append(message)

    def take(self) -> list[Any]:
        messages, self.messages = self.messages, []
        return messages


def run(
    parcel: Parcel[Worker, Result], shape: Shape, receive: Callable[[Any], None], scratch: Storage
) -> Result:
    mailbox = Mailbox.remote()  # type: ignore[attr-defined]
    folder = f"tmp/{unique_name()}"
    if shape.workers == 1:
        alone = call.options(num_cpus=shape.cpus, num_gpus=shape.gpus)
        task = alone.remote(partial(_work, parcel, mailbox), _place(shape))
    else:
        # In a task of its own, so that cancelling it ends the whole group.
        launch = partial(_launch, parcel, mailbox, shape)
        task = call.options(num_cpus=0, max_retries=0).remote(launch, scratch.url(folder))
    try:
        with cancelling([task]):
            finished = False
            while not finished:
                finished = bool(ray.wait([task], timeout=POLL_SECONDS)[0])
                for message in ray.get(mailbox.take.remote()):
                    receive(message)
            result = result_of(task)
    finally:
        scratch.remove(folder)
    if isinstance(result, Failure):
        raise result
    return result


def _place(shape: Shape) -> dict[str, Any]:
    return {"cpus": shape.threads, "gpu": 0 if shape.gpus else None, "count": shape.workers}


def _work(parcel: Parcel[Worker, Result], mailbox: Any, place: dict[str, Any]) -> Result | Failure:
    sent: list[Any] = []

    def send(message: Any) -> None:
        sent[:] = [mailbox.put.remote(message)]

    try:
        return parcel(Worker(send=send, **place))
    except Failure as failure:
        return failure  # Raising it would make Ray Train start over.
    finally:
        ray.get(sent)  # Messages arrive in order, so all are in once the last is.


def _launch(parcel: Parcel[Worker, Any], mailbox: Any, shape: Shape, storage_url: str) -> Any:
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray import train
    from ray.train.backend import Backend, BackendConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    # TorchTrainer's rendezvous listens on every interface, so the members arrange their own.
    class SharedDevices(Backend):
        share_cuda_visible_devices = True  # NCCL needs to see its neighbours' GPUs.

    class Config(BackendConfig):
        backend_cls = SharedDevices

    fs, path = filesystem(storage_url)
    trainer = DataParallelTrainer(
        lambda: _work(parcel, mailbox, _place(shape) | _place_in_group(shape)),
        backend_config=Config(),
        scaling_config=train.ScalingConfig(
            num_workers=shape.workers,
            use_gpu=bool(shape.gpus),
            resources_per_worker={"CPU": shape.cpus} | ({"GPU": 1} if shape.gpus else {}),
        ),
        run_config=train.RunConfig(
            name="group",
            storage_path=path,
            storage_filesystem=PyFileSystem(FSSpecHandler(fs)),
            failure_config=train.FailureConfig(max_failures=RETRIES),
        ),
    )
    result: Any = trainer.fit()
    return result.return_value


def _place_in_group(shape: Shape) -> dict[str, Any]:
    from ray import train
    from ray.train.collective import broadcast_from_rank_zero

    if shape.one_machine:
        rendezvous = f"file://{tempfile.gettempdir()}/shardmill-{unique_name()}"
    else:
        with socket.create_server(("", 0)) as probe:
            rendezvous = f"tcp://{ray.util.get_node_ip_address()}:{probe.getsockname()[1]}"
    place = {
        "rank": train.get_context().get_world_rank(),
        "rendezvous": broadcast_from_rank_zero(rendezvous),
    }
    if shape.gpus:
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        place["gpu"] = visible.index(str(ray.get_gpu_ids()[0]))
    return place
