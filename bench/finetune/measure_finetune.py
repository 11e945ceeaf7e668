"""Measures examples/finetune, and prints the tables of docs/finetune.md."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers
from make_finetune_runs import FOLDER as FIXTURES
from make_finetune_runs import Recipe, load, train

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples/finetune"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def output_of(*command: object) -> str:
    return subprocess.check_output([*map(str, command)], text=True)


def megabytes(count: float) -> str:
    return f"{count / 1e6:.2f} MB"


@dataclass
class Bench:
    program: Path
    scratch: Path

    def __post_init__(self) -> None:
        self.output = self.scratch / "output"
        self.conversations = self.scratch / "conversations.jsonl"
        self.preferences = self.scratch / "preferences.jsonl"
        for data in (self.conversations, self.preferences):
            folder = output_of(
                sys.executable, EXAMPLE / "prepare.py", MODEL, EXAMPLE / data.name, data
            )
        self.model = Path(folder.strip())
        self.adapter = self.scratch / "adapter"
        torch.manual_seed(1)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear")
        peft.get_peft_model(load(self.model), lora).save_pretrained(self.adapter)

    def command(self, *flags: object) -> list[str]:
        shutil.rmtree(self.output, ignore_errors=True)
        usual = ["--model", self.model, "--data", self.conversations, "--output", self.output]
        return [*map(str, [self.program, *usual, *flags])]

    def compare(self, name: str, model: Path, adapter: Path | None, data: Path, lr: float) -> None:
        recipe = Recipe(steps=20, examples_per_step=4, lr=lr)
        config, logits = self.scratch / "ds_config.json", self.scratch / "logits"
        config.write_text(recipe.deepspeed_config())
        flags = ["--model", model, "--data", data, "--config", config, "--logits", logits, "--mpi"]
        flags += ["--steps", recipe.steps, *(["--adapter", adapter] if adapter else ["--full"])]
        printed = output_of(ROOT / "scripts/mpi-local", "shm", 2, *self.command(*flags))
        ours = [float(loss) for loss in re.findall(r" loss (\S+)", printed)]
        twin = load(model, adapter)
        theirs = train(twin, data, recipe)
        gap = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))

        # A whole model's config names its type. An adapter's base would be loaded in bf16.
        loader = peft.AutoPeftModelForCausalLM if adapter else transformers.AutoModelForCausalLM
        exported = loader.from_pretrained(self.output, **({"dtype": "float32"} if adapter else {}))
        first = json.loads(data.read_text().splitlines()[0])
        tokens = torch.tensor([first.get("chosen", first)["input_ids"][:-1]])
        own = torch.frombuffer(bytearray(logits.read_bytes()), dtype=torch.float32)
        with torch.no_grad():
            loaded = exported(tokens).logits.flatten()
            gaps = [(loaded - each).abs().max() for each in (own, twin(tokens).logits.flatten())]
        fall = f"{ours[0]:.3f} to {ours[-1]:.3f}"
        print(
            f"| {name} | {lr:.0e} | {fall} | {gap:.1e} | {gaps[0]:.1e} | {gaps[1]:.1e} |",
            flush=True,
        )

    def losses(self) -> None:
        print(
            "| Run | Rate | Loss | Losses differ by | Logits, from finetune's | From the twin's |"
        )
        self.compare("SmolLM2 in full", self.model, None, self.conversations, 2e-5)
        self.compare("SmolLM2 with LoRA", self.model, self.adapter, self.conversations, 2e-4)
        self.compare("SmolLM2, DPO in full", self.model, None, self.preferences, 2e-6)
        self.compare("SmolLM2, DPO with LoRA", self.model, self.adapter, self.preferences, 2e-5)
        qwen3, data = FIXTURES / "qwen3", FIXTURES / "conversations.jsonl"
        self.compare("a tiny Qwen3 in full", qwen3, None, data, 3e-3)
        self.compare("a tiny Qwen3 with LoRA", qwen3, FIXTURES / "qwen3-adapter", data, 3e-3)

    def sizes(self) -> None:
        output_of(*self.command("--steps", 2, "--save-every", 1, "--batch", 1, "--ranks", 2))
        model = load(self.model, self.output)
        count = sum(each.numel() for each in model.parameters() if each.requires_grad)
        exported = (self.output / "adapter_model.safetensors").stat().st_size
        latest = max((self.output / "checkpoints").glob("checkpoint-*"))
        saved = sum(file.stat().st_size for file in latest.iterdir())
        print(f"| Of {count} trained parameters | Values | Files | More by |")
        for name, values, files in (
            ("export", 4 * count, exported),
            ("checkpoint", 12 * count, saved),
        ):
            print(
                f"| {name} | {megabytes(values)} | {megabytes(files)} | {files / values - 1:.1%} |"
            )

    def peak_of(self, command: list[str]) -> str:
        """A child's peak starts from its parent's size, so a small process starts the command."""
        measure = (
            "import resource, subprocess, sys;"
            "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        return megabytes(1024 * int(output_of(sys.executable, "-c", measure, *command)))

    def memory(self) -> None:
        print(f"The bf16 weights take {megabytes(2 * load(self.model).num_parameters())}.")
        print(f"Loading libtorch alone takes {self.peak_of(self.command('--help'))}.")
        print("| Precision | Least budget | Peak | Without offload |")
        for precision in ("fp32", "bf16"):
            plain = ["--precision", precision, "--steps", 3, "--batch", 1]
            flags = [*plain, "--offload-dir", self.scratch, "--memory-budget"]
            # A refusal states what the job needs. One byte less must be refused too.
            least = int(re.findall(r"\((\d+) bytes\)", self.refusal_of(*flags, 1))[0])
            self.refusal_of(*flags, least - 1)
            peaks = [self.peak_of(self.command(*each)) for each in ([*flags, least], plain)]
            print(f"| {precision} | {megabytes(least)} | {' | '.join(peaks)} |", flush=True)

    def refusal_of(self, *flags: object) -> str:
        ended = subprocess.run(self.command(*flags), capture_output=True, text=True)
        if "does not fit" not in ended.stderr:
            sys.exit(f"{flags} should have been refused:\n{ended.stderr}")
        return ended.stderr


def main() -> None:
    parts = ["losses", "sizes", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("part", nargs="?", choices=parts)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    # Offloaded files need a real disk, which /tmp may not be.
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as scratch:
        bench = Bench(arguments.program, Path(scratch))
        for part in [arguments.part] if arguments.part else parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
