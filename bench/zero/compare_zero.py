"""Runs zero_benchmark on 2 processes of 1 thread, and with --peers DeepSpeed and FSDP2 in turn."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
RANKS = 2
PAPER_BYTES = {1: 10, 2: 9, 3: 8}
UNIT = 2048 * 2048

Figures = dict[str, float]


def peer_settings() -> dict[str, dict[str, Any]]:
    buckets = {"reduce_bucket_size": UNIT, "allgather_bucket_size": UNIT}
    stage_3 = {"reduce_bucket_size": UNIT, "stage3_prefetch_bucket_size": UNIT}
    settings: dict[str, dict[str, Any]] = {}
    for stage, small in ((1, buckets), (2, buckets), (3, stage_3)):
        variants: list[tuple[str, str, dict[str, Any]]] = [
            ("defaults", "deepspeed", {}),
            ("unit-sized buckets, PyTorch's fused AdamW", "torch", small),
        ]
        for name, optimizer, more in variants:
            zero = {"stage": stage} | more
            settings[f"DeepSpeed stage {stage}, {name}"] = {"optimizer": optimizer, "zero": zero}
    settings["FSDP2, weights kept for the backward pass"] = {"reshard": False}
    settings["FSDP2, weights gathered again"] = {"reshard": True}
    return settings


def last_object(output: str) -> Figures:
    figures: Figures = json.loads([line for line in output.splitlines() if line[:2] == '{"'][-1])
    return figures


def run_ours(program: Path, scenario: str, stage: int) -> Figures:
    command = [HERE.parents[1] / "scripts/mpi-local", "shm", RANKS, program, scenario, stage]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return last_object(done.stdout)


def run_peer(setting: dict[str, Any]) -> Figures | str:
    """The figures, or the last line of a rank that failed."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"rank{rank}.log") for rank in range(RANKS)]
        command = [sys.executable, HERE / "peer_rank.py", f"{folder}/meet", json.dumps(setting)]
        ranks = []
        for rank, log in enumerate(logs):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_SIZE": RANKS}
            local = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
            environment = os.environ | {key: str(value) for key, value in (place | local).items()}
            with log.open("w") as file:
                ranks.append(
                    subprocess.Popen(
                        list(map(str, command)), env=environment, stdout=file, stderr=file
                    )
                )
        try:
            for process, log in zip(ranks, logs, strict=True):
                if process.wait(timeout=1200) != 0:
                    return log.read_text().strip().splitlines()[-1]
        finally:
            for process in ranks:
                process.kill()
        return last_object(logs[0].read_text())


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def report_alone(program: Path) -> None:
    print_head("Stage", "ns", "waiting", "without overlap", "bytes sent", "peak bytes", "in paper")
    for stage, paper in PAPER_BYTES.items():
        ours, serial = (run_ours(program, name, stage) for name in ("iteration", "serial"))
        figures = ours["ns"], ours["waiting_ns"], serial["ns"], ours["sent_bytes"]
        print_row(stage, *(f"{x:.2f}" for x in (*figures, ours["peak_bytes"])), paper)

    print_head("Case", "Stage", "ms", "reference", "ratio")
    for scenario in ("small-units", "checks", "idle-passes"):
        for stage in PAPER_BYTES:
            ours = run_ours(program, scenario, stage)
            times = (f"{ours[key]:.2f}" for key in ("ms", "reference_ms"))
            print_row(scenario, stage, *times, f"{ours['ratio']:.3f}")


def report_against_peers(program: Path) -> None:
    print_head("Setting", "ns per parameter", "peak bytes per parameter")
    ours: dict[int, list[float]] = {2: [], 3: []}
    fastest = float("inf")
    for turn, (name, setting) in enumerate(peer_settings().items()):
        stage = 2 + turn % 2
        ours[stage].append(run_ours(program, "iteration", stage)["ns"])
        peer = run_peer(setting)
        if isinstance(peer, str):
            print_row(name, f"failed: {peer}", "")
        else:
            print_row(name, f"{peer['ns']:.1f}", f"{peer['peak_bytes']:.1f}")
            fastest = min(fastest, peer["ns"])
    if fastest == float("inf"):
        sys.exit("no peer ran")

    print_head("Stage", "ns per parameter", "range", "against the fastest peer")
    for stage, times in ours.items():
        ns = statistics.median(times)
        spread = f"{min(times):.2f}-{max(times):.2f}"
        print_row(stage, f"{ns:.2f}", spread, f"{fastest / ns:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="zero_benchmark")
    parser.add_argument("--peers", action="store_true")
    arguments = parser.parse_args()
    (report_against_peers if arguments.peers else report_alone)(arguments.program)


if __name__ == "__main__":
    main()
