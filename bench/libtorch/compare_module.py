"""A libtorch GPT under ZeRO on 2 ranks of 1 thread: its time against FSDP2's, or its memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
RANKS = 2
ROUNDS = 3

Figures = dict[str, float]


class Run(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    sequences: int
    length: int
    iterations: int


TIMED = {"128 tokens": Run(4, 256, 4096, 1, 128, 15), "1,024 tokens": Run(4, 256, 4096, 8, 128, 6)}
# With 8 tokens there are next to no activations.
WEIGHED = {"GPT-2": Run(12, 768, 50257, 1, 8, 3), "GPT-2 medium": Run(24, 1024, 50257, 1, 8, 3)}
WEIGHED_AT = [(0, "in-place"), (1, "in-place"), (2, "in-place"), (3, "in-place"), (3, "copying")]
TRANSPORTS = {"copying": "tcp", "in-place": "shm"}


def last_object(output: str) -> Figures:
    figures: Figures = json.loads(output.splitlines()[-1])
    return figures


def run_ours(program: Path, stage: int, exchange: str, run: Run, **settings: str) -> Figures:
    mpi = [HERE.parents[1] / "scripts/mpi-local", TRANSPORTS[exchange], RANKS]
    command = map(str, [*mpi, program, stage, exchange, *run])
    return last_object(subprocess.check_output(list(command), env=os.environ | settings, text=True))


def run_fsdp(stage: int, run: Run) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, HERE / "fsdp_rank.py", f"{folder}/meet", RANKS]
        ranks = [
            subprocess.Popen(
                list(map(str, [*command, rank, stage, *run])), stdout=subprocess.PIPE, text=True
            )
            for rank in range(RANKS)
        ]
        try:
            outputs = [process.communicate(timeout=600)[0] for process in ranks]
        finally:
            for process in ranks:
                process.kill()
    if any(process.returncode != 0 for process in ranks):
        sys.exit("FSDP2 failed")
    return last_object(outputs[0])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def report_time(program: Path) -> None:
    """The three take turns, so that all meet the same load on the machine."""
    print_row("A rank's batch", "Stage", "FSDP2", "ours, over TCP", "ours, in place")
    for name, run in TIMED.items():
        for stage in 2, 3:
            rounds = [
                [run_fsdp(stage, run), *(run_ours(program, stage, way, run) for way in TRANSPORTS)]
                for _ in range(ROUNDS)
            ]
            losses = [figures["loss"] for figures in rounds[0]]
            if not all(abs(loss - losses[0]) < 1e-4 for loss in losses):
                sys.exit(f"the losses differ, so the times do not compare: {losses}")
            theirs, *ours = (
                statistics.median(figures["ms"] for figures in runs)
                for runs in zip(*rounds, strict=True)
            )
            cells = (f"{ms:.0f} ms, {theirs / ms:.2f} times as fast" for ms in ours)
            print_row(name, stage, f"{theirs:.0f} ms", *cells)


def report_memory(program: Path) -> None:
    print_row("Model", "Stage", "planned MiB", "peak over that", "with a fixed mmap threshold")
    for name, run in WEIGHED.items():
        for stage, exchange in WEIGHED_AT:
            found = [
                run_ours(program, stage, exchange, run),
                run_ours(program, stage, exchange, run, MALLOC_MMAP_THRESHOLD_="131072"),
            ]
            planned = found[0]["planned_mib"]
            cells = (f"{figures['peak_mib'] / planned - 1:.1%}" for figures in found)
            print_row(name, f"{stage}, {exchange}", f"{planned:.0f}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="libtorch_zero_benchmark")
    parser.add_argument("report", choices=["time", "memory"])
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    (report_time if arguments.report == "time" else report_memory)(arguments.program)


if __name__ == "__main__":
    main()
