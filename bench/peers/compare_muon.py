"""Times whole steps of Muon on GPT-2 124M's matrices, in turn with torch.optim.Muon."""

import argparse
import ctypes
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from compare import count, processor, require_one_thread_pool, seconds
from report import table

LAYER = ((2304, 768), (768, 768), (3072, 768), (768, 3072))
PYTORCH = "torch.optim.Muon"
LR = 1e-3  # Both libraries' default.

# Takes weights that have gradients, and returns the step on them.
Contender = Callable[[list[torch.Tensor]], Callable[[], object]]


def pytorch(weights: list[torch.Tensor]) -> Callable[[], object]:
    return partial(torch.optim.Muon(weights).step)


def shardstep(
    bridge: ctypes.CDLL, fastest: bool, weights: list[torch.Tensor]
) -> Callable[[], object]:
    tensors = [(w, w.grad, torch.zeros_like(w)) for w in weights if w.grad is not None]

    def step() -> None:
        for arrays in tensors:
            if error := bridge.muon_step(
                torch.get_num_threads(),
                ctypes.c_bool(fastest),
                *map(ctypes.c_size_t, arrays[0].shape),
                *(ctypes.c_void_p(array.data_ptr()) for array in arrays),
            ):
                raise RuntimeError(error.decode())

    return step


def with_gradient(gradient: torch.Tensor) -> torch.Tensor:
    weights = torch.zeros_like(gradient)
    weights.grad = gradient
    return weights


def errors(contenders: dict[str, Contender], decay: float) -> dict[str, float]:
    """Relative distances from the polynomial in fp64, where the k-th singular value is k^-decay."""
    left, right = (torch.linalg.qr(torch.randn(rows, 768)).Q for rows in (768, 3072))
    gradient = left * torch.arange(1, 769) ** -decay @ right.T
    x = gradient.double() / gradient.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    found = {}
    for name, bind in contenders.items():
        bind([weights := with_gradient(gradient)])()
        found[name] = float((weights / LR + x).norm() / x.norm())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run --peers muon", description=__doc__)
    parser.add_argument("--bridge", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--threads", type=count, default=torch.get_num_threads())
    parser.add_argument("--layers", type=count, default=12, help="of four matrices each (12)")
    parser.add_argument("--rounds", type=count, default=7, help="samples of each contender (7)")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    bridge = ctypes.CDLL(str(arguments.bridge))
    bridge.muon_step.restype = bridge.muon_fastest_products.restype = ctypes.c_char_p
    require_one_thread_pool()
    contenders: dict[str, Contender] = {
        PYTORCH: pytorch,
        f"fastest: {bridge.muon_fastest_products().decode()}": partial(shardstep, bridge, True),
        "fp32: Eigen": partial(shardstep, bridge, False),
    }
    accuracy = {f"Error, k^-{decay}": errors(contenders, decay) for decay in (0.0, 1.0, 2.0)}

    weights = [with_gradient(torch.randn(shape)) for shape in LAYER * arguments.layers]
    steps = {name: bind(weights) for name, bind in contenders.items()}
    for step in steps.values():
        step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(arguments.rounds):
        for name in order.sample(list(steps), len(steps)):
            times[name].append(seconds(steps[name]))

    def row(name: str) -> list[str]:
        speedups = [b / a for a, b in zip(times[name], times[PYTORCH], strict=True)]
        return [
            name,
            f"{statistics.median(times[name]):.2f}",
            f"{statistics.median(speedups):.2f}x",
            *(f"{each[name]:.2g}" for each in accuracy.values()),
        ]

    print(
        f"{len(weights)} matrices, {arguments.threads} threads, {processor()}; "
        f"PyTorch {torch.__version__}; shardstep with -march=native.\n",
        table(["Muon", "Seconds", "Speed-up", *accuracy], [row(name) for name in steps]),
        sep="\n",
    )


if __name__ == "__main__":
    main()
