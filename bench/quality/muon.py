"""Trains train_gpt with AdamW and with Muon at several rates, and compares the best of each."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runs import WINDOW, Run, curve, new_figure, parse_arguments, save, train

RATES = {"adamw": (1.5e-3, 3e-3, 6e-3), "muon": (5e-3, 1e-2, 2e-2)}
TITLES = {"adamw": "AdamW", "muon": "Muon, with AdamW for the rest"}
COLOURS = {"adamw": "#222222", "muon": "#1f6fd0"}

Results = dict[tuple[str, float], list[Run]]


def val_loss(runs: list[Run]) -> float:
    return statistics.mean(run.val_loss for run in runs)


def best_rate(results: Results, optimizer: str) -> float:
    return min(RATES[optimizer], key=lambda rate: val_loss(results[optimizer, rate]))


def table(results: Results) -> str:
    rows = ["| `--optimizer` | `--lr` | `val_loss` |", "|---" * 3 + "|"]
    for (optimizer, rate), runs in results.items():
        mark = "**" if rate == best_rate(results, optimizer) else ""
        rows.append(f"| {optimizer} | {rate:g} | {mark}{val_loss(runs):.3f}{mark} |")
    return "\n".join(rows)


def draw_chart(results: Results, path: Path) -> None:
    figure = new_figure(6, 3.2)
    axes = figure.subplots()
    for optimizer, title in TITLES.items():
        rate = best_rate(results, optimizer)
        runs = results[optimizer, rate]
        losses = curve(runs)
        steps = [WINDOW * (window + 1) for window in range(len(losses))]
        label = f"{title}: rate {rate:g}, val_loss {val_loss(runs):.3f}"
        axes.plot(steps, losses, color=COLOURS[optimizer], linewidth=1.2, label=label)
    axes.set(xlabel="step", ylabel=f"training loss, mean of {WINDOW} steps")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    save(figure, path)


def main() -> None:
    arguments = parse_arguments("bench/run --quality muon", __doc__, seeds=1)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        started = {
            (optimizer, rate): [
                pool.submit(train, arguments, optimizer=optimizer, lr=rate, seed=seed)
                for seed in range(1, arguments.seeds + 1)
            ]
            for optimizer, rates in RATES.items()
            for rate in rates
        }
    results = {case: [run.result() for run in runs] for case, runs in started.items()}
    draw_chart(results, chart := arguments.output / "muon.svg")
    print(table(results), f"Chart: {chart}", sep="\n\n")


if __name__ == "__main__":
    main()
