"""Runs zero_benchmark on 2 ranks of 1 thread, and with --peers each peer in turn with it."""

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
STAGES = 1, 2, 3
UNIT = 2048 * 2048

Figures = dict[str, float]
Settings = dict[str, dict[str, Any]]

# A transport and an exchange, by the name that the tables give them.
WAYS = {
    "threads, in place": ("threads", "in-place"),
    "threads, copying": ("threads", "copying"),
    "MPI, in place": ("shm", "in-place"),
    "MPI, copying": ("shm", "copying"),
    "MPI, copying over TCP": ("tcp", "copying"),
}


def peers_over_tcp() -> Settings:
    buckets = {"reduce_bucket_size": UNIT, "allgather_bucket_size": UNIT}
    stage_3 = {"reduce_bucket_size": UNIT, "stage3_prefetch_bucket_size": UNIT}
    settings: Settings = {}
    for stage, small in ((1, buckets), (2, buckets), (3, stage_3)):
        variants: list[tuple[str, str, dict[str, Any]]] = [
            ("defaults", "deepspeed", {}),
            ("unit-sized buckets, PyTorch's fused AdamW", "torch", small),
        ]
        for name, optimizer, more in variants:
            settings[f"DeepSpeed stage {stage}, {name}"] = {
                "imports": "deepspeed",
                "optimizer": optimizer,
                "zero": {"stage": stage} | more,
            }
    fsdp = {"imports": "torch.distributed.fsdp"}
    settings["FSDP2, weights kept for the backward pass"] = fsdp | {"reshard": False}
    settings["FSDP2, weights gathered again"] = fsdp | {"reshard": True}
    return settings


def peers_on_shared_memory() -> Settings:
    return {
        f"PyTorch by hand, in chunks of 2^{bits}": {"imports": "torch", "chunk": 1 << bits}
        for bits in (16, 17, 18, 19, 21)
    }


def last_object(output: str) -> Figures:
    figures: Figures = json.loads([line for line in output.splitlines() if line[:2] == '{"'][-1])
    return figures


def run_ours(program: Path, way: str, scenario: str, stage: int) -> Figures:
    transport, exchange = WAYS[way]
    mpi = [HERE.parents[1] / "scripts/mpi-local", transport, RANKS, program, "mpi"]
    command = [
        *([program, "threads"] if transport == "threads" else mpi),
        exchange,
        scenario,
        stage,
    ]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return last_object(done.stdout)


def run_peer(setting: dict[str, Any]) -> Figures | str:
    """The figures, or the last line of a rank that failed."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        logs = [Path(folder, f"rank{rank}.log") for rank in range(RANKS)]
        command = [sys.executable, HERE / "peer_rank.py", folder, json.dumps(setting)]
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
    def print_by_stage(way: str, scenario: str, form: str) -> None:
        cells = (form.format(**run_ours(program, way, scenario, stage)) for stage in STAGES)
        print_row(way, *cells)

    stages = [f"stage {stage}" for stage in STAGES]
    print_head("Over a bare step", *stages)
    for way in WAYS:
        print_by_stage(way, "bare-step", "{ratio:.2f} ({ms:.0f} ms)")
    print_head("ns, host bytes and bytes sent per parameter", *stages)
    for way in WAYS:
        print_by_stage(way, "iteration", "{ns:.2f}, {peak_bytes:.1f}, {sent_bytes:.2f}")
    for scenario in ("small-units", "two-groups", "checks", "no-overlap", "idle-passes"):
        print_head(scenario, *stages)
        for way in ("MPI, in place", "MPI, copying"):
            print_by_stage(way, scenario, "{ratio:.3f}")


def report_lending(program: Path) -> None:
    """The caller's buffers, over the library's own with the copying exchange."""
    print_head("The caller's buffers", "stage 0", "stage 1")
    for way in ("threads, copying", "MPI, copying", "MPI, copying over TCP"):
        for scenario in ("lent-blocks", "lent-odd-sizes", "lent-list"):
            runs = (run_ours(program, way, scenario, stage) for stage in (0, 1))
            print_row(f"{way}, {scenario}", *(f"{run['ratio']:.2f}" for run in runs))


def report_against(peers: Settings, program: Path, way: str) -> None:
    """Our runs take turns with the peers', so that all meet the same load on the machine."""
    print_head("Setting", "ns per parameter", "host bytes per parameter")
    ours: dict[int, list[Figures]] = {stage: [] for stage in STAGES}
    fastest = float("inf")
    for name, setting in peers.items():
        for stage, runs in ours.items():
            runs.append(run_ours(program, way, "iteration", stage))
        peer = run_peer(setting)
        if isinstance(peer, str):
            print_row(name, f"failed: {peer}", "")
        else:
            print_row(name, f"{peer['ns']:.2f}", f"{peer['peak_bytes']:.1f}")
            fastest = min(fastest, peer["ns"])
    if fastest == float("inf"):
        sys.exit("no peer ran")
    for stage, runs in ours.items():
        ns, peak = (statistics.median(run[key] for run in runs) for key in ("ns", "peak_bytes"))
        speed = f"{ns:.2f}, {fastest / ns:.2f} times as fast as the best"
        print_row(f"shardstep stage {stage}, {way}", speed, f"{peak:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="zero_benchmark")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--lent", action="store_true", help="only the caller's buffers")
    arguments = parser.parse_args()
    if arguments.peers:
        report_against(peers_on_shared_memory(), arguments.program, "MPI, in place")
        report_against(peers_over_tcp(), arguments.program, "MPI, copying over TCP")
    elif arguments.lent:
        report_lending(arguments.program)
    else:
        report_alone(arguments.program)


if __name__ == "__main__":
    main()
