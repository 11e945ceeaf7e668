"""Times AdamW in the precisions of fewer than 16 bytes, in turn with the peers' best steps."""

import random
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pytorch_updates
import torch
from check import CHECKED_SIZE, expected
from ours import Shardstep
from problem import Arena, Problem, Sequence
from report import table

Run = Callable[[], object]

OURS = "bf16 with a master"
FUSED = "PyTorch's fused bf16 update"
UPDATE = "pure-bf16 update"


def lean_problem(arena: Arena, precision: str) -> Problem:
    """`weights` holds the remainders; those and the states start at zero, as any storage allows."""
    p = arena.problem("adamw", "bf16")
    p.reset()
    p.working.copy_(p.weights)
    for array in (p.weights, *p.states):
        array.zero_()
    return replace(p, precision=precision)


def require_right_step(shardstep: Shardstep, threads: int, precision: str) -> None:
    """Rounding hides one element's change, but not the sum of many along the right direction."""
    p = lean_problem(Arena(shardstep.allocate, CHECKED_SIZE), precision)
    before = p.working.mul_(2**-6).double()  # So that the change shows in the upper 16 bits.
    wanted = expected(replace(p, weights=before))[0] - before
    shardstep.sequence(threads).bind(p)()
    share = float(((p.working.double() - before) * wanted).sum() / wanted.square().sum())
    if not abs(share - 1) < 0.03:
        raise SystemExit(f"error: a step in {precision} goes {share:.1%} of the right way")


def contenders(shardstep: Shardstep, threads: int, size: int) -> dict[str, Run]:
    """Each has buffers of its own, since one's bytes would be nonsense to another."""
    runs: dict[str, Run] = {}
    for precision in ("split", "compact", "pure-bf16"):
        require_right_step(shardstep, threads, precision)
        p = lean_problem(Arena(shardstep.allocate, size), precision)
        runs[precision] = shardstep.sequence(threads).bind(p)
    runs[UPDATE] = shardstep.sequence(threads, clips=False).bind(p)
    narrow = replace(p, weights=p.working, states=[s.view(torch.bfloat16)[:size] for s in p.states])
    runs[FUSED] = partial(pytorch_updates.fused_adamw, narrow, p.gradient, 1.0)
    return runs


def compare(
    shardstep: Shardstep,
    threads: int,
    mixed: Problem,
    peers: list[Sequence],
    time_of: Callable[[Run], float],
    rounds: int,
) -> str:
    """`peers` are the best sequences for `mixed`, the whole AdamW step with an fp32 master."""
    size = len(mixed.weights)
    runs = contenders(shardstep, threads, size)
    runs[OURS] = shardstep.sequence(threads).bind(mixed)
    theirs = {f"{peer.library}: {peer.name}": peer.bind(mixed) for peer in peers}
    runs |= theirs
    times: dict[str, list[float]] = {name: [] for name in runs}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(runs), len(runs)):
            times[name].append(time_of(runs[name]) * 1e9 / size)

    def row(name: str, reference: str) -> list[str]:
        speedup = statistics.median(
            b / a for a, b in zip(times[name], times[reference], strict=True)
        )
        ns = [f"{statistics.median(times[each]):.3f}" for each in (name, reference)]
        return [name, ns[0], reference, ns[1], f"{speedup:.2f}x"]

    peer = min(theirs, key=lambda name: statistics.median(times[name]))
    rows = [row(UPDATE, FUSED), row("split", OURS)]
    rows += [row(name, peer) for name in (OURS, "split", "pure-bf16", "compact")]
    return table(["AdamW", "ns", "Reference", "ns", "Speed-up"], rows)
