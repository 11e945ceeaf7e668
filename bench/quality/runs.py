"""What the comparisons share: their flags, a run of train_gpt, and the setup of a chart."""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WINDOW = 25


@dataclass(frozen=True)
class Run:
    losses: list[float]
    val_loss: float


def parse_arguments(command: str, description: str, seeds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=command, description=description)
    parser.add_argument("--program", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--output", type=Path, required=True, help="for the logs and the chart")
    parser.add_argument("--data", type=Path, required=True, help="(the library's headers)")
    parser.add_argument("--seeds", type=int, choices=range(1, 100), metavar="N", default=seeds)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments


def train(arguments: argparse.Namespace, **case: object) -> Run:
    """One rank on one core, so that as many runs as there are cores go side by side."""
    log = arguments.output / f"{'-'.join(map(str, case.values()))}.jsonl"
    flags = case | {"log": log, "data": arguments.data, "steps": arguments.steps}
    flags |= {"ranks": 1, "threads": 1, "sample": 0}
    command = [arguments.program, *(f"--{k}={v}" for k, v in flags.items())]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    *steps, last = map(json.loads, log.read_text().splitlines())
    print(f"{log.stem}: {last['val_loss']:.4f}", file=sys.stderr)
    return Run([step["loss"] for step in steps], last["val_loss"])


def curve(runs: list[Run]) -> list[float]:
    """The mean loss over the seeds, in each window of steps."""
    starts = range(0, len(runs[0].losses), WINDOW)
    return [statistics.mean(x for run in runs for x in run.losses[s : s + WINDOW]) for s in starts]


def new_figure(width: float, height: float) -> Any:  # noqa: ANN401
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figures = importlib.import_module("matplotlib.figure")
    return figures.Figure((width, height), layout="constrained")


def save(figure: Any, path: Path) -> None:  # noqa: ANN401
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    figure.savefig(path.with_suffix(".png"))
