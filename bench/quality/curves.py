"""Trains train_gpt in each precision, and compares its val_loss with an fp32 master's."""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "lion": "Lion", "adagrad": "Adagrad"}
BASELINE = "bf16"
COLOURS = {BASELINE: "#222222", "split": "#1f6fd0", "pure-bf16": "#e08a1e", "compact": "#2a9d5c"}
WINDOW = 25


@dataclass(frozen=True)
class Run:
    losses: list[float]
    val_loss: float


Results = dict[tuple[str, str], list[Run]]


def train(arguments: argparse.Namespace, optimizer: str, precision: str, seed: int) -> Run:
    """One rank on one core, so that as many runs as there are cores go side by side."""
    log = arguments.output / f"{optimizer}-{precision}-{seed}.jsonl"
    flags = {"optimizer": optimizer, "precision": precision, "seed": seed, "log": log}
    flags |= {"data": arguments.data, "steps": arguments.steps, "ranks": 1, "threads": 1}
    command = [arguments.program, "--sample=0", *(f"--{k}={v}" for k, v in flags.items())]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    *steps, last = map(json.loads, log.read_text().splitlines())
    print(f"{log.stem}: {last['val_loss']:.4f}", file=sys.stderr)
    return Run([step["loss"] for step in steps], last["val_loss"])


def table(results: Results) -> str:
    rows = ["| Rule | Precision | Mean `val_loss` | Over the seeds | Difference |"]
    rows.append("|---" * 5 + "|")
    for (optimizer, precision), runs in results.items():
        losses = [run.val_loss for run in runs]
        baseline = [run.val_loss for run in results[optimizer, BASELINE]]
        mean = statistics.mean(losses)
        excess = mean / statistics.mean(baseline) - 1
        cells = [OPTIMIZERS[optimizer], precision, f"{mean:.4f}"]
        cells.append(f"{min(losses):.3f} to {max(losses):.3f}")
        cells.append("" if precision == BASELINE else f"{excess:+.2%}")
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def curve(runs: list[Run]) -> list[float]:
    """The mean loss over the seeds, in each window of steps."""
    starts = range(0, len(runs[0].losses), WINDOW)
    return [statistics.mean(x for run in runs for x in run.losses[s : s + WINDOW]) for s in starts]


def draw_chart(results: Results, path: Path) -> None:
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = importlib.import_module("matplotlib.figure").Figure((10, 5), layout="constrained")
    rows = figure.subplots(2, len(OPTIMIZERS), sharex=True, sharey="row")
    for (optimizer, title), above, below in zip(OPTIMIZERS.items(), *rows, strict=True):
        baseline = curve(results[optimizer, BASELINE])
        steps = [WINDOW * (window + 1) for window in range(len(baseline))]
        for precision, colour in COLOURS.items():
            losses = curve(results[optimizer, precision])
            excess = [100 * (a / b - 1) for a, b in zip(losses, baseline, strict=True)]
            above.plot(steps, losses, color=colour, linewidth=1, label=precision)
            below.plot(steps, excess, color=colour, linewidth=1)
        above.set_title(title)
        below.set_xlabel("step")
        for axes in (above, below):
            axes.spines[["top", "right"]].set_visible(False)
    rows[0][0].set_ylabel("training loss, mean of the seeds")
    rows[1][0].set_ylabel(f"% above {BASELINE} with an fp32 master")
    rows[0][0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    figure.savefig(path.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run --quality", description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--output", type=Path, required=True, help="for the logs and the chart")
    parser.add_argument("--data", type=Path, required=True, help="(the library's headers)")
    parser.add_argument("--seeds", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        seeds = range(1, arguments.seeds + 1)
        started = {
            case: [pool.submit(train, arguments, *case, seed) for seed in seeds]
            for case in product(OPTIMIZERS, COLOURS)
        }
    results = {case: [run.result() for run in runs] for case, runs in started.items()}
    draw_chart(results, chart := arguments.output / "quality.svg")
    print(table(results), f"Chart: {chart}", sep="\n\n")


if __name__ == "__main__":
    main()
