"""Fine-tunes a GPT-2 with train_gpt and with PyTorch in turn, and fails unless they agree.

A child's peak memory starts at its parent's, so this file leaves PyTorch to pytorch_gpt2.py.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

STEPS = 20
OFFLOADED_STEPS = 5
RANKS = 2
BATCH = 2
CONTEXT = 64


@dataclass
class Run:
    losses: list[float]
    seconds: list[float]  # Of each step but the first.
    peak_bytes: int
    val_loss: float | None = None


def run_ours(command: list[str]) -> Run:
    """The log is a pipe, so that a step's time is that between two of its records."""
    reader, writer = os.pipe()
    logged = [*command, "--log", f"/dev/fd/{writer}"]
    process = subprocess.Popen(logged, stdout=subprocess.DEVNULL, pass_fds=[writer])
    os.close(writer)
    with os.fdopen(reader) as log:
        arrivals = [(time.perf_counter(), json.loads(line)) for line in log]
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"failed with status {process.returncode}: {' '.join(command)}")
    *steps, (_, last) = arrivals
    return Run(
        losses=[record["loss"] for _, record in steps],
        seconds=[end - start for (start, _), (end, _) in pairwise(steps)],
        peak_bytes=1024 * usage.ru_maxrss,
        val_loss=last["val_loss"],
    )


def smallest_budget(command: list[str]) -> int:
    """What a refusal says that the run needs, once one byte less has been refused too."""

    def needed_beyond(budget: int) -> int:
        limited = [*command, "--memory-budget", str(budget)]
        errors = subprocess.run(limited, capture_output=True, text=True).stderr
        found = re.search(r"needs [^(]*\((\d+) bytes\).*under the memory budget", errors)
        if not found:
            sys.exit(f"a budget of {budget} bytes was not refused as expected: {errors}")
        return int(found[1])

    return needed_beyond(needed_beyond(2**20) - 1)


def run_pytorch(model: Path, tokens: Path, export: Path) -> dict[str, Any]:
    """One process with a thread for each of our ranks. Huge pages speed up its temporaries."""
    script = Path(__file__).with_name("pytorch_gpt2.py")
    sizes = STEPS, RANKS * BATCH, CONTEXT, RANKS
    command = [sys.executable, *map(str, (script, model, tokens, export, *sizes))]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "THP_MEM_ALLOC_ENABLE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stderr}\nthe run in PyTorch failed")
    figures: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return figures


def print_table(titles: list[str], rows: list[list[object]]) -> None:
    print()
    lines: list[Sequence[object]] = [titles, ["---"] * len(titles), *rows]
    for cells in lines:
        print("| " + " | ".join(map(str, cells)) + " |")


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.0f}"


def report_costs(ours: Run, offloaded: Run, budget: int, peer: dict[str, Any]) -> None:
    theirs = Run(peer["losses"], peer["seconds"][1:], peer["peak_bytes"])
    runs = {
        f"PyTorch, of which {mebibytes(peer['import_bytes'])} MiB are its imports": theirs,
        "train_gpt": ours,
        f"train_gpt, with file offload in a budget of {mebibytes(budget)} MiB": offloaded,
    }
    rows: list[list[object]] = []
    for name, run in runs.items():
        step = statistics.median(run.seconds)
        time_ratio = step / statistics.median(theirs.seconds)
        memory = mebibytes(run.peak_bytes), f"{run.peak_bytes / theirs.peak_bytes:.2f}"
        rows.append([name, f"{step:.2f}", f"{time_ratio:.2f}", *memory])
    print_table(["Run", "s per step", "of PyTorch's", "peak RSS, MiB", "of PyTorch's"], rows)


def report_agreement(ours: Run, offloaded: Run, peer: dict[str, Any]) -> bool:
    pairs = list(zip(ours.losses, peer["losses"], strict=True))
    rows: list[list[object]] = [[i, f"{a:.6f}", f"{b:.6f}"] for i, (a, b) in enumerate(pairs, 1)]
    print_table(["Step", "train_gpt's loss", "PyTorch's"], rows)

    def within(what: str, differences: list[float], limit: float) -> tuple[str, str, bool]:
        return (
            f"{what}, within {limit}",
            f"{max(differences):.1e}",
            all(d <= limit for d in differences),
        )

    val_gap = abs(peer["export_val_loss"] - ours.val_loss)
    checks = [
        within("each loss is PyTorch's", [abs(a - b) for a, b in pairs], 1e-3),
        ("transformers loads the export", str(peer["load_faults"] or ""), not peer["load_faults"]),
        ("its tokenizer gives the same ids", "", peer["tokenizer_agrees"]),
        within("its val_loss there is train_gpt's", [val_gap], 1e-4),
        within(
            "its weights are PyTorch's, over how far those moved", [peer["export_distance"]], 1e-2
        ),
        ("file offload changes no loss", "", offloaded.losses == ours.losses[:OFFLOADED_STEPS]),
    ]
    rows = [[what, found, "passed" if ok else "FAILED"] for what, found, ok in checks]
    print_table(["Check", "Found", "Result"], rows)
    return all(ok for _, _, ok in checks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("train_gpt", "model", "tokens"):
        parser.add_argument(path, type=Path)
    arguments = parser.parse_args()
    model, tokens = arguments.model, arguments.tokens
    flags = f"--precision fp32 --zero 3 --ranks {RANKS} --batch {BATCH} --context {CONTEXT}"
    command = [str(arguments.train_gpt), "--model", str(model), "--data", str(tokens)]
    command += [*flags.split(), "--threads", "1", "--sample", "0"]

    # Beside the model, because /tmp may be memory.
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        export = Path(folder, "export")
        print("Training with train_gpt", file=sys.stderr)
        ours = run_ours([*command, "--steps", str(STEPS), "--export", str(export)])
        print("Training with PyTorch", file=sys.stderr)
        peer = run_pytorch(model, tokens, export)
        print("Training with train_gpt and file offload", file=sys.stderr)
        command += ["--steps", str(OFFLOADED_STEPS), "--no-overlap"]
        command += ["--offload", "nvme", "--offload-dir", folder]
        budget = smallest_budget(command)
        offloaded = run_ours([*command, "--memory-budget", str(budget)])

    agrees = report_agreement(ours, offloaded, peer)
    report_costs(ours, offloaded, budget, peer)
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
