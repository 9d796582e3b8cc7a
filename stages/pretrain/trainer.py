"""One optimiser step, with the same gradients however the batch is divided."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from stages.models.batch_norm import forget_statistics, update_statistics
from stages.models.method import Encoded, Gather, Method
from stages.models.packing import to_device
from stages.models.precision import autocast
from stages.pretrain.sharding import is_sharded, laid_out_like, whole
from stages.pretrain.team import Team

LARGEST_GRADIENT_NORM = 1.0


class Trainer:
    def __init__(
        self,
        model: Method,
        optimizers: Sequence[Optimizer],
        loss_weights: Mapping[str, float],
        team: Team,
        gather: Gather,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.optimizers, self.team = model.train(), optimizers, team
        self.loss_weights = {name: weight for name, weight in loss_weights.items() if weight}
        self._gather, self._dtype = gather, dtype
        self._replica: Any = model
        self._sharded = is_sharded(next(model.parameters()))
        if team.size > 1 and not self._sharded:
            # Looking for unused parameters also keeps the buckets fixed, and so the order in
            # which gradients are added is the same after a resume.
            self._replica = DistributedDataParallel(model, find_unused_parameters=True)

    def step(self, micro_batches: Sequence[Any], lr: float) -> dict[str, Tensor]:
        """Returns the losses and the gradient's norm, still on the device."""
        figures = self.find_gradients(micro_batches)
        self.model.adjust_gradients()
        norm = nn.utils.clip_grad_norm_(
            self.model.parameters(), LARGEST_GRADIENT_NORM, foreach=True
        )
        figures["gradient_norm"] = whole(norm)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["rate"]
            optimizer.step()
            optimizer.zero_grad()
        return figures

    def find_gradients(self, micro_batches: Sequence[Any]) -> dict[str, Tensor]:
        batches = [to_device(batch, self.team.device) for batch in micro_batches]
        if len(batches) == 1:
            figures = self._differentiate(self._encode(self._replica, batches[0]))
        else:
            figures = self._accumulate(batches)
        update_statistics(self.model, self.team.sum)
        return figures

    def measure(self, micro_batches: Sequence[Any], gather: Gather) -> dict[str, Tensor]:
        """A batch's losses, without learning from it."""
        with self.evaluating():
            parts = [
                self._encode(self.model, to_device(b, self.team.device)) for b in micro_batches
            ]
            return self._losses(_joined(parts), gather)[1]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """All of the model's methods work inside, sharded or not, if every worker calls them."""
        self.model.eval()
        if self._sharded:
            self._replica.unshard()
        try:
            # Evaluations are too short to repay compiling the blocks again for their shapes.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            if self._sharded:
                self._replica.reshard()
            self.model.train()

    def weights(self) -> dict[str, Tensor]:
        """Whole, on rank 0. Every worker must call it."""
        return self._collected(self.model.state_dict())

    def state(self) -> dict[str, Tensor]:
        """The weights and the optimisers' state, likewise."""
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in sorted(optimizer.state_dict()["state"].items()):
                tensors |= {f"{number}/{index}/{name}": state[name] for name in sorted(state)}
        return self._collected(tensors)

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.model.state_dict().items()
        self.model.load_state_dict(
            {n: laid_out_like(tensors[f"model/{n}"], like) for n, like in own}
        )
        for number, optimizer in enumerate(self.optimizers):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
            for path, value in tensors.items():
                if path.startswith(f"{number}/"):
                    _, index, name = path.split("/")
                    weight = weights[int(index)]
                    state[int(index)][name] = (
                        value if name == "step" else laid_out_like(value, weight)
                    )
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _collected(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        gathered = ((name, whole(value)) for name, value in tensors.items())
        return {name: value.cpu() for name, value in gathered if self.team.rank == 0}

    def _encode(self, module: nn.Module, batch: Any) -> Encoded:
        with autocast(self.team.device, self._dtype):
            return module(batch, tuple(self.loss_weights))

    def _losses(self, encoded: Encoded, gather: Gather) -> tuple[Tensor, dict[str, Tensor]]:
        """This worker's part of the weighted loss, and the whole batch's figures."""
        losses = self.model.losses(encoded, gather)
        own = torch.stack([torch.stack(loss) for loss in losses.values()])
        totals, counts = self.team.sum(own.detach()).unbind(1)
        counts = counts.clamp_min(1)
        weights = [self.loss_weights[name] for name in losses]

        def weighted(means: Tensor) -> Tensor:
            return torch.stack([w * mean for w, mean in zip(weights, means, strict=True)]).sum()

        means = totals / counts
        named = {f"loss/{name}": mean for name, mean in zip(losses, means, strict=True)}
        with torch.no_grad():
            named |= self.model.figures(encoded, gather)
        return weighted(own[:, 0] / counts), {"loss": weighted(means)} | named

    def _differentiate(self, encoded: Encoded) -> dict[str, Tensor]:
        own, figures = self._losses(encoded, self._gather)
        (own * self.team.size).backward()  # DDP and FSDP divide by the team's size.
        return figures

    def _accumulate(self, batches: Sequence[Any]) -> dict[str, Tensor]:
        """Finds the gradient of every encoding first, then carries each back through the model.

        Each micro-batch is encoded twice, and in return meets the whole batch's negatives.
        """
        with torch.no_grad():
            cached = [self._encode(self.model, batch) for batch in batches]
        forget_statistics(self.model)
        cached = [{name: x.clone().requires_grad_() for name, x in part.items()} for part in cached]
        figures = self._differentiate(_joined(cached))
        for batch, part in zip(batches, cached, strict=True):
            # FSDP reduces each time, which keeps its gradients sharded.
            unsynced = isinstance(self._replica, DistributedDataParallel) and part is not cached[-1]
            with self._replica.no_sync() if unsynced else nullcontext():
                encoded = self._encode(self._replica, batch)
                names = [
                    n for n, x in encoded.items() if x.requires_grad and part[n].grad is not None
                ]
                torch.autograd.backward([encoded[n] for n in names], [part[n].grad for n in names])
        return figures


def _joined(parts: Sequence[Encoded]) -> Encoded:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
