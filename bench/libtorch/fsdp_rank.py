"""One rank of transformer.hpp's GPT under FSDP2, with the iteration of zero.cpp.

Rank 0 ends by printing one JSON object. compare_module.py starts the ranks.
"""

import argparse
import json
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

HEAD_WIDTH = 64


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_WIDTH))
        mixed = functional.scaled_dot_product_attention(
            *parts.permute(2, 0, 3, 1, 4).unbind(), is_causal=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Gpt(nn.Module):  # type: ignore[misc]
    def __init__(self, layers: int, width: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                parameter.data.normal_(0, 0.02, generator=generator_for(name))
            else:
                parameter.data.fill_(name.endswith("norm.weight"))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.tokens(text[:, :-1]) + self.positions.weight
        for layer in self.layers:
            x = layer(x)
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def generator_for(name: str) -> torch.Generator:
    seed = 0
    for letter in name.encode():
        seed = (31 * seed + letter) % 2**32
    return torch.Generator().manual_seed(seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meeting_file")
    shape = "layers", "width", "vocabulary", "sequences", "length"
    for name in "ranks", "rank", "stage", *shape, "iterations":
        parser.add_argument(name, type=int)
    asked = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{asked.meeting_file}", rank=asked.rank, world_size=asked.ranks
    )
    mesh = init_device_mesh("cpu", (asked.ranks,))
    model = Gpt(asked.layers, asked.width, asked.vocabulary, asked.length)
    for layer in model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=asked.stage == 3)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.manual_seed(asked.rank)
    text = torch.randint(asked.vocabulary, (asked.sequences, asked.length + 1))

    times = []
    for _ in range(asked.iterations):
        dist.barrier()
        start = time.perf_counter()
        loss = model(text)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        times.append(float(seconds))
    if asked.rank == 0:
        ms = 1e3 * statistics.median(times[asked.iterations // 3 :])
        print(json.dumps({"ms": ms, "loss": loss.item()}), flush=True)
    dist.barrier()
    # An orderly exit now and then aborts, while Gloo's threads still run.
    os._exit(0)


if __name__ == "__main__":
    main()
