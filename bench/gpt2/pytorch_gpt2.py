"""train_gpt's fine-tuning recipe in PyTorch, and then a look at what train_gpt exported.

It ends by printing one JSON object. check_gpt2.py starts it.
"""

import argparse
import json
import math
import resource
import struct
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel

SEED = 1
PEAK_RATE = 1e-4
WARM_UP_STEPS = 50
BATCH_POSITION = 1  # `purpose::batch_position` of examples/train_gpt/random.hpp


def random_bits(*key: int) -> int:
    bits, mask = 0, 2**64 - 1
    for part in key:
        bits = ((bits ^ part) + 0x9E3779B97F4A7C15) & mask
        bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & mask
        bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & mask
        bits ^= bits >> 31
    return bits


class Corpus:
    """The sequences of examples/train_gpt/corpus.cpp, each with the target of its last token."""

    def __init__(self, file: Path, context: int) -> None:
        self.ids = torch.tensor([i for (i,) in struct.iter_unpack("<I", file.read_bytes()[16:])])
        self.context = context
        self.training_size = len(self.ids) - len(self.ids) // 10

    def sequences(self, starts: list[int]) -> torch.Tensor:
        return torch.stack([self.ids[start : start + self.context + 1] for start in starts])

    def training_batch(self, step: int, count: int) -> torch.Tensor:
        draws = (random_bits(SEED, BATCH_POSITION, step, sequence) for sequence in range(count))
        return self.sequences([bits % (self.training_size - self.context) for bits in draws])

    def validation_batch(self) -> torch.Tensor:
        inputs = len(self.ids) - self.training_size - 1
        count = min(inputs // self.context, 512)
        return self.sequences([self.training_size + i * (inputs // count) for i in range(count)])


def load(folder: Path) -> GPT2LMHeadModel:
    # `eval` turns dropout off, and changes nothing else in a GPT-2.
    return GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).eval()


def loss_of(model: GPT2LMHeadModel, batch: torch.Tensor) -> torch.Tensor:
    logits = model(batch[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def train(model: GPT2LMHeadModel, data: Corpus, steps: int, sequences: int) -> dict[str, Any]:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    losses, seconds = [], []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = PEAK_RATE * step / WARM_UP_STEPS
        loss = loss_of(model, data.training_batch(step, sequences))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(loss.detach()))
        seconds.append(time.perf_counter() - start)
    return {"losses": losses, "seconds": seconds, "peak_bytes": peak_bytes()}


def distance(one: GPT2LMHeadModel, other: GPT2LMHeadModel) -> float:
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return math.sqrt(sum(float((a - b).double().square().sum()) for a, b in pairs))


def inspect_export(
    export: Path, original: Path, trained: GPT2LMHeadModel, data: Corpus
) -> dict[str, Any]:
    exported, report = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    text = AutoTokenizer.from_pretrained(original).decode(data.ids)
    with torch.no_grad():
        return {
            "load_faults": {kind: sorted(map(str, keys)) for kind, keys in report.items() if keys},
            "tokenizer_agrees": AutoTokenizer.from_pretrained(export)(text).input_ids
            == data.ids.tolist(),
            "export_val_loss": float(loss_of(exported.eval(), data.validation_batch())),
            "export_distance": distance(exported, trained) / distance(load(original), trained),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("model", "tokens", "export"):
        parser.add_argument(path, type=Path)
    for number in ("steps", "sequences", "context", "threads"):
        parser.add_argument(number, type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    figures: dict[str, Any] = {"import_bytes": peak_bytes()}
    data = Corpus(arguments.tokens, arguments.context)
    model = load(arguments.model)
    figures |= train(model, data, arguments.steps, arguments.sequences)
    figures |= inspect_export(arguments.export, arguments.model, model, data)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
