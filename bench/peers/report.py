"""The tables and the chart."""

import importlib
import statistics
from dataclasses import dataclass, field
from pathlib import Path

COLOURS = {"shardstep": "#1f6fd0", "DeepSpeed": "#e08a1e", "PyTorch": "#8a8f98"}
PEERS = ("DeepSpeed", "PyTorch")
RULE_NAMES = {"adamw": "AdamW", "lion": "Lion", "adagrad": "Adagrad"}


@dataclass
class Timing:
    library: str
    calls: str
    in_pieces: bool
    discrepancy: str
    ns_per_parameter: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.ns_per_parameter)


@dataclass
class Case:
    rule: str
    precision: str
    finalists: list[Timing]
    eliminated: list[Timing]

    @property
    def title(self) -> str:
        kind = "update" if self.precision == "fp32" else "whole step"
        return f"{RULE_NAMES[self.rule]}, {self.precision} {kind}"

    def best(self, library: str) -> Timing:
        return min((t for t in self.finalists if t.library == library), key=lambda t: t.median)

    def speedup(self, pieces: bool = True) -> float:
        """The median over rounds of a peer's time over ours, for the peer where that is least."""
        ours = self.best("shardstep").ns_per_parameter
        return min(
            statistics.median(a / b for a, b in zip(t.ns_per_parameter, ours, strict=True))
            for t in self.finalists
            if t.library in PEERS and (pieces or not t.in_pieces)
        )


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def figure_of(timing: Timing) -> str:
    return f"{timing.median:.3f}" + (" †" if timing.discrepancy else "")


def summary(cases: list[Case]) -> str:
    rows = [
        [
            case.title,
            *(figure_of(case.best(library)) for library in COLOURS),
            f"{case.speedup():.2f}x",
            f"{case.speedup(pieces=False):.2f}x",
        ]
        for case in cases
    ]
    text = table(["ns per parameter", *COLOURS, "Speed-up", "Against whole tensors"], rows)
    return text + ("\n† Computes a different update.\n" if "†" in text else "")


def details(cases: list[Case]) -> str:
    rows = [
        [
            case.title,
            t.library,
            t.calls,
            f"{t.median:.3f}",
            str(len(t.ns_per_parameter)),
            t.discrepancy,
        ]
        for case in cases
        for t in sorted(case.finalists + case.eliminated, key=lambda t: (t.library, t.median))
    ]
    return table(["Step", "Library", "Calls", "ns per parameter", "Samples", "Discrepancy"], rows)


def draw_chart(cases: list[Case], subtitle: str, paths: list[Path]) -> None:
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = importlib.import_module("matplotlib.figure").Figure((8, 5.6), layout="constrained")
    axes = figure.subplots()
    for place, (library, colour) in enumerate(COLOURS.items()):
        timings = [case.best(library) for case in cases]
        positions = [row + 0.27 * (place - 1) for row in range(len(cases))]
        bars = axes.barh(positions, [t.median for t in timings], 0.25, color=colour, label=library)
        axes.bar_label(bars, [figure_of(t) for t in timings], padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), [case.title for case in cases])
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("ns per parameter, each library at its best (shorter is faster)")
    axes.set_title(subtitle, loc="left", fontsize=9)
    axes.legend(frameon=False)
    for path in paths:
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )
