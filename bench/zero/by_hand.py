"""ZeRO written by hand in PyTorch for one host: the strongest peer that we could build.

Like shardstep's in-place exchange, it keeps one copy of the weights in shared memory, and each
rank sums its slice straight from all ranks' gradients. It works in chunks that stay in cache from
one operator to the next, and checks nothing.
"""

import math
from pathlib import Path

import torch


class ByHand:
    """Calling it runs an iteration on `units` of `size` elements, and returns the first weight."""

    def __init__(self, folder: Path, units: int, size: int, chunk: int) -> None:
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()

        def shared(name: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
            flat = torch.from_file(str(folder / name), True, math.prod(shape), dtype=dtype)
            torch.distributed.barrier()
            return flat.view(shape)

        chunks = size // self.ranks // chunk
        # Two sets of gradients take turns, so that one barrier for each unit is enough.
        self.gradients = shared(
            "gradients", torch.bfloat16, 2, self.ranks, self.ranks, chunks, chunk
        )
        self.weights = shared("weights", torch.bfloat16, units, self.ranks, chunks, chunk)
        self.squares = shared("squares", torch.float64, self.ranks).numpy()
        self.arrivals = shared("arrivals", torch.int64, self.ranks).numpy()
        self.sums = torch.zeros(units, chunks, chunk, dtype=torch.bfloat16)
        master = torch.full(self.sums.shape, 0.5)
        own = self.weights[:, self.rank], self.sums, master, master * 0, master * 0
        self.chunks = [[a[unit, k] for a in own] for unit in range(units) for k in range(chunks)]
        self.widened = torch.empty(chunk)
        self.steps = torch.zeros(())

    def barrier(self) -> None:
        """Spins, since a rank that sleeps wakes late."""
        self.arrivals[self.rank] += 1
        while self.arrivals.min() < self.arrivals[self.rank]:
            pass

    def backward(self) -> float:
        """Leaves the sums of this rank's slices, and returns the sum of their squares."""
        squares = 0.0
        for unit in reversed(range(len(self.sums))):
            self.gradients[unit % 2, self.rank].fill_(5e-4)
            self.barrier()
            first, second = self.gradients[unit % 2, :, self.rank]
            for a, b, total in zip(first, second, self.sums[unit], strict=True):
                self.widened.copy_(torch.add(a, b, out=total))
                squares += self.widened.dot(self.widened).item()
        return squares

    def __call__(self) -> float:
        self.squares[self.rank] = self.backward()
        self.barrier()
        # One divisor both averages the sums and clips their norm to 1.
        divisor = torch.tensor(max(float(self.ranks), math.sqrt(self.squares.sum())))
        self.steps += 1
        for working, total, master, m, v in self.chunks:
            torch._fused_adamw_(
                *([a] for a in (master, self.widened.copy_(total), m, v)),
                [],
                [self.steps],
                lr=1e-3,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.01,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
            )
            working.copy_(master)
        self.barrier()
        return float(self.weights[0, 0, 0, 0])
