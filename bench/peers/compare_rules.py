"""Times SGD, LAMB and sparse Adagrad in turn with PyTorch and the floor, on the same buffers."""

import argparse
import ctypes
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytorch_rules
import torch
from compare import MEBI, count, processor, require_one_thread_pool, seconds
from ours import Shardstep
from problem import LR, STEP
from pytorch_rules import DECAY, Run, Tensors
from report import table

DENSE_RULES = {"sgd": ("SGD", 0), "momentum_sgd": ("SGD with momentum", 1), "lamb": ("LAMB", 2)}
TENSOR_COUNT = 16
ROWS, WIDTH, LISTED = 1_000_000, 64, 10_000
OURS, FLOOR = "shardstep", "floor"


class RuleCall(ctypes.Structure):
    _fields_ = (
        ("rule", ctypes.c_char_p),
        ("threads", ctypes.c_int),
        ("step", ctypes.c_int64),
        ("lr", ctypes.c_double),
        ("weight_decay", ctypes.c_double),
        ("size", ctypes.c_size_t),
        ("width", ctypes.c_size_t),
        ("gradient", ctypes.c_void_p),
        ("updated", ctypes.c_void_p * 3),
        ("rows", ctypes.c_void_p),
        ("row_count", ctypes.c_size_t),
    )


def fill(updated: Tensors) -> None:
    """Gives the weights and the states the same plausible values each time."""
    values = torch.randn(MEBI, generator=torch.Generator().manual_seed(0))
    for array, period in zip(
        updated, (values, 1e-3 * values.abs(), 1e-6 * values**2), strict=False
    ):
        for part in array.split(MEBI):
            part.copy_(period[: len(part)])


def require_one_update(title: str, runs: dict[str, Run], updated: Tensors) -> None:
    """Errors are measured against the change, which is small beside the value."""

    def result(run: Run) -> torch.Tensor:
        fill(updated)
        run()
        return torch.stack([array[::61] for array in updated]).double()

    before, ours = result(lambda: None), result(runs[OURS])
    for name, run in runs.items():
        error = float(((result(run) - ours).abs().sum(1) / (ours - before).abs().sum(1)).max())
        if not error <= 1e-3:
            raise SystemExit(f"error: {title}: {name} and shardstep differ by {error:.1%}")


class Bench:
    def __init__(self, bridge: Path, size: int, threads: int, rounds: int) -> None:
        self._library = ctypes.CDLL(str(bridge))
        self._library.bridge_rule_step.restype = ctypes.c_char_p
        self.shardstep = Shardstep(bridge)
        self._size, self._threads, self._rounds = size, threads, rounds
        longest = max(size, ROWS * WIDTH)
        self._arrays = [self.shardstep.allocate(4 * longest).view(torch.float32) for _ in range(5)]
        self._arrays[0].normal_(std=1e-2)

    def dense(self, rule: str) -> list[list[str]]:
        title, state_count = DENSE_RULES[rule]
        gradient, scratch, *updated = (a[: self._size] for a in self._arrays[: 3 + state_count])
        g, u, w, *states = (list(a.chunk(TENSOR_COUNT)) for a in (gradient, scratch, *updated))
        call = self._call(rule, len(w[0]), updated, weight_decay=DECAY)
        runs: dict[str, Run] = {OURS: partial(self._step, call)}
        if rule == "lamb":
            runs["foreach"] = partial(pytorch_rules.foreach_lamb, w, g, states[0], states[1], u)
        else:
            runs |= pytorch_rules.sgd_steps(w, g, states[0] if states else [])
        require_one_update(title, runs, updated)
        self._library.bridge_choose_floor(ctypes.byref(call))
        return self._race(title, runs | {FLOOR: self._library.bridge_run_floor})

    def sparse(self) -> list[list[str]]:
        """Each run gets new rows, so that none finds them in a cache. About 0.5% are repeats."""
        title = f"Adagrad on {LISTED:,} of {ROWS:,} rows of {WIDTH}"
        updated = [array[: ROWS * WIDTH] for array in self._arrays[2:4]]
        rows = torch.randint(ROWS, [LISTED])
        values = self._arrays[0][: LISTED * WIDTH].view(-1, WIDTH)
        arguments = (updated[0].view(-1, WIDTH), updated[1].view(-1, WIDTH), rows, values)
        call = self._call("adagrad", WIDTH, updated, rows=rows.data_ptr(), row_count=LISTED)
        runs: dict[str, Run] = {
            OURS: partial(self._step, call),
            "torch.optim": partial(pytorch_rules.sparse_adagrad, *arguments),
            "index operators": partial(pytorch_rules.indexed_adagrad, *arguments),
        }
        require_one_update(title, runs, updated)
        return self._race(title, runs, prepare=lambda: rows.random_(ROWS))

    def _call(self, rule: str, width: int, updated: Tensors, **others: float) -> RuleCall:
        return RuleCall(
            rule=rule.encode(),
            threads=self._threads,
            step=STEP,
            lr=LR,
            size=len(updated[0]),
            width=width,
            gradient=self._arrays[0].data_ptr(),
            updated=tuple(array.data_ptr() for array in updated),
            **others,
        )

    def _step(self, call: RuleCall) -> None:
        if error := self._library.bridge_rule_step(ctypes.byref(call)):
            raise RuntimeError(error.decode())

    def _race(
        self, title: str, runs: dict[str, Run], prepare: Callable[[], object] = lambda: None
    ) -> list[list[str]]:
        """A row for each reference, with the median over rounds of its time over ours."""
        times: dict[str, list[float]] = {name: [] for name in runs}
        order = random.Random(0)
        for _ in range(self._rounds):
            for name in order.sample(list(runs), len(runs)):
                prepare()
                times[name].append(seconds(runs[name]) * 1e3)
        ours = times.pop(OURS)
        rows = []
        for name, theirs in times.items():
            ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
            ms = [f"{statistics.median(each):.2f}" for each in (ours, theirs)]
            speed = f"{ratio:.0%}" if name == FLOOR else f"{ratio:.2f}x"
            rows.append([title, ms[0], name if name == FLOOR else f"PyTorch, {name}", ms[1], speed])
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run --peers rules", description=__doc__)
    parser.add_argument("--bridge", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--parameters", type=count, default=64, help="in units of 2^20 (64)")
    parser.add_argument("--threads", type=count, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=count, default=19, help="samples of each step (19)")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.sparse.check_sparse_tensor_invariants.disable()
    bench = Bench(
        arguments.bridge, arguments.parameters * MEBI, arguments.threads, arguments.rounds
    )
    require_one_thread_pool()

    rows = [row for rule in DENSE_RULES for row in bench.dense(rule)] + bench.sparse()
    print(
        f"{arguments.parameters}M fp32 parameters in {TENSOR_COUNT} tensors, "
        f"{arguments.threads} threads, {processor()}; shardstep on {bench.shardstep.isa}; "
        f"PyTorch {torch.__version__}.\n"
    )
    print(table(["Step", "ms", "Reference", "ms", "Our speed"], rows))


if __name__ == "__main__":
    main()
