"""The stall of PyTorch's dcp.async_save, measured as background.cpp measures ours.

Two processes each hold half of 1,440 MiB: fp32 weights and Adam's two states, in 30 units.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

RANKS, UNITS, UNIT_SIZE, ROUNDS = 2, 30, 4 << 20, 5


def timed(work: Callable[[], object]) -> float:
    """Rank 0's seconds, so that all ranks derive the same lengths of passes from them."""
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    seconds = [time.perf_counter() - start]
    dist.broadcast_object_list(seconds)
    return seconds[0]


class StallMeter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = {
            f"{array}.{unit}.{dist.get_rank()}": torch.rand(UNIT_SIZE // RANKS)
            for array in ("weights", "exp_avg", "exp_avg_sq")
            for unit in range(UNITS)
        }
        # The writing thread makes collectives, so it needs a group of its own.
        self.group = dist.new_group()

    def timed_and_cleared(self, work: Callable[[], object]) -> float:
        seconds = timed(work)
        if dist.get_rank() == 0:
            shutil.rmtree(self.folder)
            os.sync()
        return seconds

    def blocking(self) -> float:
        return self.timed_and_cleared(lambda: dcp.save(self.state, checkpoint_id=self.folder))

    def stall(self, stager: DefaultStager | None, passes: Callable[[], object]) -> float:
        """The seconds that a save adds to the passes and the wait for its end."""

        def save_and_train() -> None:
            pending = dcp.async_save(
                self.state, checkpoint_id=self.folder, process_group=self.group, async_stager=stager
            )
            passes()
            getattr(pending, "upload_completion", pending).result()

        return self.timed_and_cleared(save_and_train) - timed(passes)


def compute(turns: int) -> None:
    """Arithmetic that keeps a core busy, mostly without Python's lock."""
    matrix = torch.ones(256, 256)
    for _ in range(turns):
        matrix @ matrix


def measure(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    meter = StallMeter(folder / "checkpoint")
    write = max(meter.blocking(), meter.blocking())
    turns = int(2 * write * 500 / timed(lambda: compute(500)))
    kept = DefaultStager(
        StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=True,
            use_non_blocking_copy=False,
        )
    )
    kinds: dict[str, Callable[[], object]] = {
        "idle": lambda: time.sleep(2 * write),
        "busy": lambda: compute(turns),
    }
    for name, stager in (("dcp.async_save", None), ("with a kept, asynchronous stager", kept)):
        for kind, passes in kinds.items():
            rounds = [(meter.blocking(), meter.stall(stager, passes)) for _ in range(ROUNDS)]
            blocking, stall = (statistics.median(column) for column in zip(*rounds, strict=True))
            if rank == 0:
                print(
                    f"| {name} | {kind} for twice the write | {1e3 * blocking:.1f} "
                    f"| {1e3 * stall:.1f} | {stall / blocking:.1%} |",
                    flush=True,
                )
    kept.close()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder.resolve()) as folder:
        torch.multiprocessing.spawn(measure, (Path(folder),), nprocs=RANKS)


if __name__ == "__main__":
    main()
