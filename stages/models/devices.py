import torch

from cluster.worker import Worker


def device_of(worker: Worker) -> torch.device:
    """Also gives torch the worker's share of the cores."""
    torch.set_num_threads(worker.cpus)
    if worker.gpu is None or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(worker.gpu)
    return torch.device("cuda", worker.gpu)
