"""Puts a model on its devices: sharded, recomputed and compiled where each pays."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stages.models.layers import repeated_blocks
from stages.pretrain.loop import Schedule
from stages.pretrain.sharding import shard
from stages.pretrain.team import Team

LARGE_MODEL_PARAMETERS = 600_000_000
# Compiling takes about a minute, and speeds up only steps that keep a GPU busy.
COMPILED_PARAMETERS, COMPILED_STEPS, COMPILED_SECONDS = 50_000_000, 2000, 300
# Each kind of block is compiled for fixed and for varying shapes, and when accumulating, with and
# without gradients. Past torch's own limit of 8, the rest would stay uncompiled.
MOST_COMPILATIONS = 32


def lay_out(
    model: nn.Module,
    team: Team,
    schedule: Schedule,
    sharding: str = "auto",
    recompute: bool | None = None,
    compiled: bool | None = None,
) -> None:
    parameters = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    large, on_gpu = parameters >= LARGE_MODEL_PARAMETERS, team.device.type == "cuda"
    if compiled is None:
        long = (schedule.steps or 0) >= COMPILED_STEPS or (
            schedule.seconds or 0
        ) >= COMPILED_SECONDS
        compiled = on_gpu and long and parameters >= COMPILED_PARAMETERS
    if on_gpu:
        torch.backends.cudnn.benchmark = True
    if compiled:
        torch._dynamo.config.recompile_limit = MOST_COMPILATIONS
    for block in repeated_blocks(model):
        if large if recompute is None else recompute:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if compiled:
            block.compile()  # Alike blocks share one compilation.
    if team.size > 1 and (sharding == "fsdp" or (sharding == "auto" and large)):
        shard(model, team.device, team.size)
    model.to(team.device)
