"""Runs the program that $FINETUNE names against what tests/fixtures/make_finetune_runs.py recorded.

It needs nothing beyond Python's own library.
"""

import itertools
import json
import os
import re
import runpy
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import unittest
from array import array
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures/finetune"
MPIRUN = [str(ROOT / "scripts/mpi-local"), "shm", "2"]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}


def read_json(file: Path) -> Any:  # noqa: ANN401
    return json.loads(file.read_text())


def tensors_in(folder: Path) -> dict[str, tuple[str, list[int], bytes]]:
    """The type, the shape and the bytes of each tensor in the folder's files."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        raw = file.read_bytes()
        start = 8 + struct.unpack_from("<Q", raw)[0]
        for name, entry in json.loads(raw[8:start]).items():
            if name != "__metadata__":
                first, last = entry["data_offsets"]
                tensors[name] = (entry["dtype"], entry["shape"], raw[start + first : start + last])
    return tensors


def losses_in(output: str) -> list[float]:
    return [float(loss) for loss in re.findall(r"^step .* loss (\S+)", output, re.MULTILINE)]


class FinetuneTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.output = self.folder / "output"

    def command(
        self, *flags: object, model: str = "llama", data: str = "conversations"
    ) -> list[str]:
        """Of a repeated flag the last counts, so `flags` may replace any of these."""
        usual = ["--model", FIXTURES / model, "--data", FIXTURES / f"{data}.jsonl", "--steps", 6]
        usual += ["--config", FIXTURES / "ds_config.json", "--output", self.output]
        return [os.environ["FINETUNE"], *map(str, [*usual, *flags])]

    def train(self, command: list[str]) -> list[float]:
        ended = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
        self.assertEqual(ended.returncode, 0, ended.stderr)
        return losses_in(ended.stdout)

    def assert_refused(self, command: list[str], message: str) -> None:
        ended = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
        self.assertIn(ended.returncode, (1, 2), message)
        self.assertIn(message, ended.stderr)

    def assert_close(self, got: list[float], wanted: list[float], limit: float, what: str) -> None:
        for one, other in zip(got, wanted, strict=True):
            self.assertLessEqual(abs(one - other), limit, what)

    def assert_as_recorded(self, losses: list[float], run: str) -> None:
        self.assert_close(losses, read_json(FIXTURES / run / "losses.json"), 1e-5, "a loss")
        exported, recorded = tensors_in(self.output), tensors_in(FIXTURES / run)
        self.assertEqual(exported.keys(), recorded.keys())
        for name, (dtype, shape, values) in exported.items():
            self.assertEqual((dtype, shape), recorded[name][:2], name)
            self.assert_close([*array("f", values)], [*array("f", recorded[name][2])], 2e-5, name)

    def altered(self, fixture: str, **changes: object) -> Path:
        """A copy of a model's or an adapter's folder, with other values in its config."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        shutil.copytree(FIXTURES / fixture, folder, dirs_exist_ok=True)
        config = folder / ("adapter_config.json" if "adapter" in fixture else "config.json")
        config.write_text(json.dumps(read_json(config) | changes))
        return folder

    def test_llama_in_full_on_mpi(self) -> None:
        losses = self.train(MPIRUN + self.command("--full", "--mpi", "--max-file-size", "8kB"))
        self.assert_as_recorded(losses, "llama-full-on-conversations")
        index = read_json(self.output / "model.safetensors.index.json")
        self.assertGreater(len(set(index["weight_map"].values())), 1)
        config = read_json(FIXTURES / "llama/config.json") | {"dtype": "float32"}
        self.assertEqual(read_json(self.output / "config.json"), config)
        self.assertTrue((self.output / "generation_config.json").is_file())

    def test_qwen3_with_lora(self) -> None:
        adapter = FIXTURES / "qwen3-adapter"
        losses = self.train(self.command("--adapter", adapter, "--ranks", 2, model="qwen3"))
        self.assert_as_recorded(losses, "qwen3-lora-on-conversations")
        first = read_json(adapter / "adapter_config.json")
        first["base_model_name_or_path"] = str(FIXTURES / "qwen3")
        written = read_json(self.output / "adapter_config.json")
        self.assertEqual(written, {key: first[key] for key in written})
        self.assertLessEqual({"r", "lora_alpha", "use_rslora", "target_modules"}, written.keys())

    def test_qwen3_with_dpo_in_full(self) -> None:
        losses = self.train(self.command("--full", "--ranks", 2, model="qwen3", data="pairs"))
        self.assert_as_recorded(losses, "qwen3-full-on-pairs")

    def test_llama_with_dpo_and_lora_in_files_resumed_on_other_ranks(self) -> None:
        flags = ["--adapter", FIXTURES / "llama-adapter", "--offload-dir", self.folder]
        losses = self.train(self.command(*flags, "--ranks", 2, "--steps", 2, data="pairs"))
        losses += self.train(self.command(*flags, data="pairs"))
        self.assert_as_recorded(losses, "llama-lora-on-pairs")

    def test_a_config_from_before_transformers_5(self) -> None:
        rope = read_json(FIXTURES / "llama/config.json")["rope_parameters"]
        older = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "head_dim": None}
        model = self.altered("llama", rope_parameters=None, **older)
        losses = self.train(self.command("--full", "--model", model, "--zero", 1))
        self.assert_as_recorded(losses, "llama-full-on-conversations")

    def test_bf16(self) -> None:
        flags = ["--full", "--precision", "bf16", "--ranks", 2]
        losses = self.train(self.command(*flags, model="qwen3", data="pairs"))
        recorded = read_json(FIXTURES / "qwen3-full-on-pairs/losses.json")
        self.assert_close(losses, recorded, 0.02, "a loss")
        self.assertEqual({dtype for dtype, _, _ in tensors_in(self.output).values()}, {"BF16"})
        self.assertEqual(read_json(self.output / "config.json")["dtype"], "bfloat16")

    def test_a_new_adapter_starts_from_the_model_and_learns(self) -> None:
        losses = self.train(self.command("--lora-targets", "v_proj,up_proj", "--steps", 12))
        recorded = read_json(FIXTURES / "llama-full-on-conversations/losses.json")
        self.assertAlmostEqual(losses[0], recorded[0], delta=1e-5)
        self.assertLess(losses[11], losses[0] - 0.2)  # These two steps have the same examples.
        self.assertEqual(len(tensors_in(self.output)), 2 * 2 * 2)

    def test_a_stopped_run_ends_as_an_unbroken_one(self) -> None:
        flags = ["--ranks", 2, "--config", ROOT / "examples/finetune/ds_config.json", "--steps", 80]
        command = self.command(*flags)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as job:
            assert job.stdout is not None
            first = next(line for line in job.stdout if line.startswith("step"))
            job.send_signal(signal.SIGTERM)
            output = first + job.stdout.read()
        self.assertEqual(job.returncode, 0)
        self.assertIn("Stopped", output)
        unbroken = self.train(self.command(*flags, "--output", self.folder / "unbroken"))
        self.assertEqual(losses_in(output) + self.train(command), unbroken)
        self.assertEqual(tensors_in(self.output), tensors_in(self.folder / "unbroken"))

    def test_other_peoples_folders_are_left_alone(self) -> None:
        model = self.altered("llama")
        self.assert_refused(self.command("--output", model), "is not empty")
        self.assert_refused(self.command("--model", model, "--output", f"{model}/."), "own input")
        self.train(self.command("--steps", 1))
        self.assert_refused(self.command("--full"), "holds another run; give --output")
        self.assert_refused(self.command("--lora-alpha", 1), "LoRA's scale was 2.0")
        self.assert_refused(self.command("--model", model), "holds another run: --model was")
        self.assert_refused(self.command("--adapter", self.output), "own input")

    def test_what_the_model_lacks_is_refused_by_name(self) -> None:
        cases: list[tuple[str, object, str]] = [
            ("model_type", "qwen2", 'model_type is "qwen2"'),
            ("hidden_act", "gelu", 'hidden_act is "gelu"'),
            ("attention_bias", True, "attention_bias is true"),
            ("use_sliding_window", True, "use_sliding_window is true"),
            ("rope_scaling", {"type": "yarn"}, 'rope_scaling/type is "yarn"'),
            ("hidden_size", None, "hidden_size is missing"),
            ("num_hidden_layers", 1, "has the tensor 'model.layers.1."),
        ]
        for key, value, message in cases:
            model = self.altered("llama", **{key: value})
            self.assert_refused(self.command("--model", model), message)

    def test_other_kinds_of_adapter_are_refused_by_name(self) -> None:
        cases: list[tuple[str, object, str]] = [
            ("use_dora", True, "use_dora is true"),
            ("rank_pattern", {"q_proj": 4}, "rank_pattern is {"),
            ("init_lora_weights", "pissa", 'init_lora_weights is "pissa"'),
            ("target_modules", ["q_proj", "lm_head"], "target 'lm_head' is no projection"),
            ("target_modules", ["q_proj"], "self_attn.v_proj.lora_A.weight', which its config"),
        ]
        for key, value, message in cases:
            adapter = self.altered("llama-adapter", **{key: value})
            self.assert_refused(self.command("--adapter", adapter), message)

    def test_bad_data_and_flags_are_refused(self) -> None:
        good = '{"input_ids": [1, 2], "labels": [-100, 2]}'
        data = self.folder / "data.jsonl"
        for line, message in [
            (good.replace("[1,", "[32,"), "a token is not among the model's 32"),
            (good.replace("-100, 2", "1, -100"), "no token after the first has a label"),
            (f'{{"chosen": {good}, "rejected": {good}}}', "conversations and pairs are mixed"),
        ]:
            data.write_text(f"{good}\n{line}\n")
            self.assert_refused(self.command("--data", data), f"data.jsonl:2: {message}")
        self.assert_refused(self.command("--full", "--lora-rank", 4), "--lora-rank would have no")
        self.assert_refused(self.command("--beta", 1), "the data has no pairs")
        self.assert_refused(self.command("--memory-budget", "1kB"), "does not fit")


class PrepareTest(unittest.TestCase):
    """prepare.py, with a stand-in for transformers whose tokens are characters."""

    def examples(self, record: object) -> Any:  # noqa: ANN401
        def render(messages: list[dict[str, str]], **options: bool) -> str:
            # Like Qwen3's, this template drops the reasoning from all but the last message.
            texts = [re.sub(r"\(.*\)", "", each["content"]) for each in messages[:-1]]
            ending = "|" if options.get("add_generation_prompt") else ""
            return ".|".join([*texts, messages[-1]["content"]]) + "." + ending

        library = mock.Mock()
        tokenizer = library.AutoTokenizer.from_pretrained.return_value
        tokenizer.apply_chat_template = render
        tokenizer.encode = lambda text, **_: map(ord, text)
        with mock.patch.dict(sys.modules, transformers=library, huggingface_hub=library):
            chat = runpy.run_path(str(ROOT / "examples/finetune/prepare.py"))["Chat"](Path())
        return chat.examples(record)

    def labels_of(self, *texts: str) -> list[str]:
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": next(roles), "content": text} for text in texts]
        return [self.spelt(each) for each in self.examples({"messages": messages})]

    def spelt(self, sequence: dict[str, list[int]]) -> str:
        return "".join("_" if label < 0 else chr(label) for label in sequence["labels"])

    def test_only_answers_have_labels(self) -> None:
        self.assertEqual(self.labels_of("q", "ab", "q", "c"), ["___ab.____c."])
        self.assertEqual(self.labels_of("q", "(x)ab", "q", "c"), ["___(x)ab.", "__________c."])
        [pair] = self.examples({"prompt": "q", "chosen": "ab", "rejected": "c"})
        self.assertEqual([*map(self.spelt, pair.values())], ["___ab.", "___c."])
        with self.assertRaisesRegex(ValueError, "nothing to learn"):
            self.labels_of("q")


if __name__ == "__main__":
    unittest.main()
