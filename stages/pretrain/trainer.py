"""One optimiser step, with the same gradients however the batch is divided."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from stages.models.batch_norm import forget_statistics, update_statistics
from stages.models.method import Encoded, Gather, Method
from stages.models.packing import to_device
from stages.models.precision import autocast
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
        self._replica: nn.Module = model
        if team.size > 1:
            # Looking for unused parameters also keeps the buckets fixed, and so the order in
            # which gradients are added is the same after a resume.
            self._replica = DistributedDataParallel(model, find_unused_parameters=True)

    def step(self, micro_batches: Sequence[Any], lr: float) -> dict[str, Tensor]:
        """Returns the losses and the gradient's norm, still on the device."""
        figures = self.find_gradients(micro_batches)
        self.model.adjust_gradients()
        parameters = self.model.parameters()
        figures["gradient_norm"] = nn.utils.clip_grad_norm_(
            parameters, LARGEST_GRADIENT_NORM, foreach=True
        )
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

    def state(self) -> dict[str, Tensor]:
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {n.removeprefix(prefix): x for n, x in tensors.items() if n.startswith(prefix)}

        self.model.load_state_dict(under("model/"))
        for number, optimizer in enumerate(self.optimizers):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state: dict[int, dict[str, Tensor]] = {}
            for path, value in under(f"{number}/").items():
                index, name = path.split("/")
                if value.shape == (weight := weights[int(index)]).shape and name != "step":
                    # Fused kernels need the state laid out in memory as its weight is.
                    value = torch.empty_like(weight).copy_(value)
                state.setdefault(int(index), {})[name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _encode(self, module: nn.Module, batch: Any) -> Encoded:
        with autocast(self.team.device, self._dtype):
            return module(batch, self.loss_weights.keys())

    def _differentiate(self, encoded: Encoded) -> dict[str, Tensor]:
        losses = self.model.losses(encoded, self._gather)
        own = torch.stack([torch.stack(loss) for loss in losses.values()])
        totals, counts = self.team.sum(own.detach()).unbind(1)
        counts = counts.clamp_min(1)
        weights = [self.loss_weights[name] for name in losses]

        def weighted(means: Tensor) -> Tensor:
            return torch.stack([w * mean for w, mean in zip(weights, means, strict=True)]).sum()

        (weighted(own[:, 0] / counts) * self.team.size).backward()  # DDP divides by the size.
        means = totals / counts
        named = {f"loss/{name}": mean for name, mean in zip(losses, means, strict=True)}
        return {"loss": weighted(means)} | named

    def _accumulate(self, batches: Sequence[Any]) -> dict[str, Tensor]:
        """Finds the gradient of every encoding first, then carries each back through the model.

        Each micro-batch is encoded twice, and in return meets the whole batch's negatives.
        """
        with torch.no_grad():
            cached = [self._encode(self.model, batch) for batch in batches]
        forget_statistics(self.model)
        joined = {
            name: torch.cat([part[name].requires_grad_() for part in cached]) for name in cached[0]
        }
        figures = self._differentiate(joined)
        for batch, part in zip(batches, cached, strict=True):
            unsynced = isinstance(self._replica, DistributedDataParallel) and part is not cached[-1]
            with self._replica.no_sync() if unsynced else nullcontext():  # type: ignore[operator]
                encoded = self._encode(self._replica, batch)
                names = [name for name, value in encoded.items() if value.requires_grad]
                torch.autograd.backward([encoded[n] for n in names], [part[n].grad for n in names])
        return figures
