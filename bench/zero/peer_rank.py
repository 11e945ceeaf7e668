"""One rank of a peer's job on the CPU: the iteration of iteration.cpp.

Rank 0 ends by printing one JSON object. compare_zero.py starts the ranks.
"""

import importlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from by_hand import ByHand

UNITS = 32
SIDE = 2048
PARAMETERS = UNITS * SIDE * SIDE
WARM_UP = 3
ROUNDS = 5


class NearlyFree(torch.autograd.Function):  # type: ignore[misc]
    """Reads one weight going forwards, and writes every gradient going backwards."""

    @staticmethod
    def forward(ctx: Any, activation: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
        return torch.maximum(activation, weight[0, 0])

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:  # noqa: ANN401
        return upstream, torch.full((SIDE, SIDE), 5e-4, dtype=torch.bfloat16)


class Block(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((SIDE, SIDE), 0.5, dtype=dtype))

    def forward(self, activation: torch.Tensor) -> torch.Tensor:
        return NearlyFree.apply(activation, self.weight)


def activation() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)


def with_deepspeed(optimizer: str, zero: dict[str, Any]) -> Callable[[], float]:
    deepspeed = importlib.import_module("deepspeed")

    model = torch.nn.Sequential(*(Block(torch.bfloat16) for _ in range(UNITS)))
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }
    own = None
    if optimizer == "torch":
        own = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        config["optimizer"] = {"type": "AdamW", "params": {"weight_decay": 0.01}}
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), optimizer=own, config=config
    )

    def iterate() -> float:
        loss = engine(activation()).sum()
        engine.backward(loss)
        engine.step()
        return float(loss.detach())

    return iterate


def with_fsdp(reshard: bool) -> Callable[[], float]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    model = torch.nn.Sequential()
    for _ in range(UNITS):
        block = Block(torch.float32)
        model.append(fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard))
    fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def iterate() -> float:
        loss = model(activation()).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return iterate


def over_ranks(operation: Any, mine: float) -> float:  # noqa: ANN401
    value = torch.tensor(mine, dtype=torch.float64)
    dist.all_reduce(value, operation)
    return float(value)


def memory_bytes() -> tuple[int, int]:
    """What this process holds now, and held at its peak. Shared pages are divided among sharers."""
    text = Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()
    size = {key: 1024 * int(kib) for key, kib in re.findall(r"(\w+):\s+(\d+) kB", text)}
    return size["Pss"], size["Pss"] + size["VmHWM"] - size["VmRSS"]


def main() -> None:
    folder, setting = Path(sys.argv[1]), json.loads(sys.argv[2])
    torch.set_num_threads(1)
    importlib.import_module(setting.pop("imports"))
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/meet",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    imports, _ = memory_bytes()
    iterate: Callable[[], float]
    if "chunk" in setting:
        iterate = ByHand(folder, UNITS, SIDE * SIDE, **setting)
    else:
        iterate = with_fsdp(**setting) if "reshard" in setting else with_deepspeed(**setting)
    losses, times = [], []
    for _ in range(WARM_UP + ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        losses.append(iterate())
        times.append(over_ranks(dist.ReduceOp.MAX, time.perf_counter() - start))
    if not losses[-1] < losses[0]:
        sys.exit(f"the weights did not move, so the time means nothing: {losses}")
    peak = over_ranks(dist.ReduceOp.SUM, memory_bytes()[1] - imports)
    if dist.get_rank() == 0:
        ns = 1e9 * statistics.median(times[WARM_UP:]) / PARAMETERS
        print(json.dumps({"ns": ns, "peak_bytes": peak / PARAMETERS}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
