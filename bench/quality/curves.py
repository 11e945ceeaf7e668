"""Trains train_gpt in each precision, and compares its val_loss with an fp32 master's."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from runs import WINDOW, Run, curve, new_figure, parse_arguments, save, train

OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "lion": "Lion", "adagrad": "Adagrad"}
BASELINE = "bf16"
COLOURS = {BASELINE: "#222222", "split": "#1f6fd0", "pure-bf16": "#e08a1e", "compact": "#2a9d5c"}

Results = dict[tuple[str, str], list[Run]]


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


def draw_chart(results: Results, path: Path) -> None:
    figure = new_figure(10, 5)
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
    save(figure, path)


def main() -> None:
    arguments = parse_arguments("bench/run --quality", __doc__, seeds=3)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        seeds = range(1, arguments.seeds + 1)
        started = {
            (optimizer, precision): [
                pool.submit(train, arguments, optimizer=optimizer, precision=precision, seed=seed)
                for seed in seeds
            ]
            for optimizer, precision in product(OPTIMIZERS, COLOURS)
        }
    results = {case: [run.result() for run in runs] for case, runs in started.items()}
    draw_chart(results, chart := arguments.output / "quality.svg")
    print(table(results), f"Chart: {chart}", sep="\n\n")


if __name__ == "__main__":
    main()
