"""Times shardstep, PyTorch and DeepSpeed in turn, in one process, on the same buffers."""

import argparse
import os
import platform
import random
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lean
import pytorch_updates
import torch
from check import discrepancy
from deepspeed_updates import DeepSpeed
from ours import Shardstep
from problem import DTYPES, STATE_COUNTS, Arena, Problem, Sequence
from report import PEERS, Case, Timing, details, draw_chart, summary
from sequences import NORMS, sequences_of

HEATS = 3
MEBI = 1 << 20


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def fastest_norm(gradient: torch.Tensor) -> str:
    """The fastest of the norms that are right to within bf16's precision."""
    exact = sum(float(part.double().square().sum()) for part in gradient.split(MEBI)) ** 0.5
    right = [name for name, norm in NORMS.items() if abs(float(norm(gradient)) / exact - 1) < 2**-7]
    return min(right, key=lambda n: min(seconds(partial(NORMS[n], gradient)) for _ in range(HEATS)))


def measure(problem: Problem, sequences: list[Sequence], rounds: int) -> Case:
    """Heats find each library's best sequences, whole and in pieces; then those alone are timed."""
    field = [
        (Timing(s.library, s.name, s.in_pieces, discrepancy(s, problem)), s.bind(problem))
        for s in sequences
    ]
    problem.reset()

    def run_round(entrants: list[tuple[Timing, Callable[[], object]]]) -> None:
        for timing, run in entrants:
            timing.ns_per_parameter.append(seconds(run) * 1e9 / len(problem.weights))

    def within(factor: float) -> list[tuple[Timing, Callable[[], object]]]:
        """Those whose best time is within `factor` of the best in their group."""

        def record(like: Timing) -> float:
            group = (
                t for t, _ in field if (t.library, t.in_pieces) == (like.library, like.in_pieces)
            )
            return min(min(t.ns_per_parameter) for t in group)

        return [(t, run) for t, run in field if min(t.ns_per_parameter) <= factor * record(t)]

    run_round(field)
    for _ in range(HEATS - 1):
        run_round(within(2.0))
    final = within(1.3)  # wide, so that a noisy heat cannot cost a peer its best sequence
    finalists = [timing for timing, _ in final]
    eliminated = [timing for timing, _ in field if timing not in finalists]
    for timing in finalists:
        timing.ns_per_parameter.clear()
    order = random.Random(0)
    for _ in range(rounds):
        run_round(order.sample(final, len(final)))
    return Case(problem.rule, problem.precision, finalists, eliminated)


def require_one_thread_pool() -> None:
    """With two OpenMP runtimes, the idle threads of one would spin against the other's work."""
    maps = Path("/proc/self/maps").read_text()
    runtimes = set(re.findall(r"\S*/lib[gi]?omp[^/\s]*\.so\S*", maps))
    if len(runtimes) > 1 and os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive":
        raise SystemExit(
            f"error: {' and '.join(sorted(runtimes))} are both loaded and would compete; "
            "build with GCC, or set OMP_WAIT_POLICY=passive"
        )


def huge_page_mebibytes() -> int:
    found = re.search(r"AnonHugePages: *(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return int(found[1]) >> 10 if found else 0


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run --peers", description=__doc__)
    parser.add_argument("--bridge", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--output", type=Path, help="the folder for the tables and the chart")
    parser.add_argument("--parameters", type=count, default=64, help="in units of 2^20 (64)")
    parser.add_argument("--threads", type=count, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=count, default=19, help="samples of each finalist (19)")
    parser.add_argument("--lean-only", action="store_true", help="just AdamW in bf16 and less")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(arguments.threads)  # DeepSpeed shares this setting.
    shardstep, deepspeed = Shardstep(arguments.bridge), DeepSpeed(arguments.threads)
    require_one_thread_pool()
    arena = Arena(shardstep.allocate, arguments.parameters * MEBI)

    cases = []
    lean_table = ""
    for precision in ["bf16"] if arguments.lean_only else DTYPES:
        norm = "dot"
        if precision != "fp32":
            (sample := arena.problem("adamw", precision)).reset()
            norm = fastest_norm(sample.gradient)
        for rule in ["adamw"] if arguments.lean_only else STATE_COUNTS:
            print(f"Timing {rule} in {precision}", file=sys.stderr)
            problem = arena.problem(rule, precision)
            sequences = [shardstep.sequence(arguments.threads)]
            for library, updates in (
                ("DeepSpeed", deepspeed.updates(problem)),
                ("PyTorch", pytorch_updates.updates(problem)),
            ):
                for update in updates:
                    sequences += sequences_of(library, update, problem.mixed, norm)
            if wrong := discrepancy(sequences[0], problem):
                raise SystemExit(f"error: shardstep's {rule} in {precision} is wrong: {wrong}")
            cases.append(measure(problem, sequences, arguments.rounds))
            if (rule, precision) == ("adamw", "bf16"):
                best = [(peer, cases[-1].best(peer).calls) for peer in PEERS]
                peers = [s for s in sequences if (s.library, s.name) in best]
                lean_table = lean.compare(
                    shardstep, arguments.threads, problem, peers, seconds, arguments.rounds
                )

    setting = f"{arguments.parameters}M parameters, {arguments.threads} threads, {processor()}"
    heading = (
        f"{setting}; {huge_page_mebibytes()} MiB in huge pages.\n"
        f"shardstep on {shardstep.isa}; "
        f"PyTorch {torch.__version__} on {torch.backends.cpu.get_cpu_capability()}; "
        f"DeepSpeed {deepspeed.version} with {' '.join(deepspeed.flags)}.\n"
    )
    tables, *charts = (arguments.output / f"peers.{kind}" for kind in ("md", "svg", "png"))
    tables.write_text("\n".join((heading, summary(cases), lean_table, details(cases))))
    draw_chart(cases, f"{setting}, {shardstep.isa}", charts)
    print(
        heading,
        summary(cases),
        lean_table,
        f"Every sequence: {tables}\nChart: {charts[0]}",
        sep="\n",
    )


if __name__ == "__main__":
    main()
