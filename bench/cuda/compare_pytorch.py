"""Times PyTorch's fused AdamW on the tensors that cuda_benchmark timed, and prints the ratios."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

CALLS = 20
ROUNDS = 10
TYPICAL_VALUE = 0.0115


def seconds_for(work: Callable[[], object], wait: Callable[[], object]) -> float:
    """The method of measure.cuh: the median round of calls in a row, after one to warm up."""
    rounds = []
    for _ in range(ROUNDS):
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            work()
        wait()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds[1:]) / CALLS


def pytorch_seconds(sizes: list[int], device: str) -> tuple[float, float, float]:
    """Seconds for a step, for a clip and a step, and for those with bf16 copies."""
    import torch

    weights = [torch.full((size,), TYPICAL_VALUE, device=device) for size in sizes]
    for weight in weights:
        weight.grad = weight.clone()
    optimizer = torch.optim.AdamW(weights, lr=1e-4, weight_decay=0.01, fused=True)
    wait = getattr(torch, device).synchronize

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()

    halves = [weight.bfloat16() for weight in weights]
    half_gradients = [half.clone() for half in halves]
    gradients = [weight.grad for weight in weights]

    def mixed_step() -> None:
        """The fused step divides by `grad_scale`, so clipping needs no pass of its own."""
        norm = torch.stack(torch._foreach_norm(half_gradients)).norm()
        torch._foreach_copy_(gradients, half_gradients)
        optimizer.grad_scale = norm.float().clamp(min=1.0)
        optimizer.step()
        torch._foreach_copy_(halves, weights)

    return (
        seconds_for(optimizer.step, wait),
        seconds_for(clip_and_step, wait),
        seconds_for(mixed_step, wait),
    )


def report(name: str, ours: float, theirs: float) -> None:
    ratio = theirs / ours
    print(
        f"{name}: {1e3 * ours:.3f} ms, {ratio:.2f} times as fast as PyTorch's {1e3 * theirs:.3f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file that cuda_benchmark wrote")
    ours = json.loads(parser.parse_args().results.read_text())
    try:
        import torch
    except ImportError:
        print("skipped: the comparison with PyTorch, which is not installed")
        return
    if not torch.cuda.is_available():
        print(f"skipped: the comparison with PyTorch {torch.__version__}, which finds no GPU")
        return

    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    step, clip_and_step, mixed_step = pytorch_seconds(ours["sizes"], "cuda")
    report("step", ours["step"], step)
    report("clip and step", ours["clip_and_step"], clip_and_step)
    report("whole mixed step", ours["mixed_step"], mixed_step)


if __name__ == "__main__":
    main()
