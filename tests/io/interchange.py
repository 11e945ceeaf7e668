"""interchange.py PROGRAM: files pass both ways between shardstep and the safetensors package.

It also reads a checkpoint by docs/checkpoint-format.md alone.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

Tensors = dict[str, NDArray[Any]]


def make_model() -> Tensors:
    random = np.random.default_rng(7)
    # Magnitudes from below fp16's subnormals to near its largest value.
    wide = random.standard_normal((1500, 1001)) * 10.0 ** random.uniform(-9, 4, (1500, 1001))
    return {
        "wte.weight": wide.astype(np.float32),
        "h.0.attn.weight": random.standard_normal((3, 17, 29)).astype(ml_dtypes.bfloat16),
        "h.0.mlp.weight": random.standard_normal((33, 41)).astype(np.float16),
        '層 "0" слой': random.standard_normal(700),
        "scalar": np.array(0.1, np.float32),
        "empty": np.zeros((0, 4), np.float32),
    }


def write_single(model: Tensors, folder: Path) -> None:
    extra: Tensors = {"mask": np.ones(5, np.bool_), "positions": np.arange(9)}
    save_file(model | extra, folder / "model.safetensors", metadata={"format": "pt"})


def write_sharded(model: Tensors, folder: Path) -> None:
    files = {name: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, name in enumerate(model)}
    for file in set(files.values()):
        save_file({name: model[name] for name in model if files[name] == file}, folder / file)
    index = {"metadata": {"total_size": sum(t.nbytes for t in model.values())}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def from_fp24(rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.pad(rows, ((0, 0), (1, 0))).view(np.float32).ravel()


def from_moment_blocks(rows: NDArray[np.uint8], array: str) -> NDArray[np.float32]:
    scales, codes = rows[:, :8].copy().view(np.float32), rows[:, 40:].astype(np.int32)
    ratio = np.where(codes > 0, (1 + (codes + 1) % 8 / 8) * 2.0 ** ((codes + 1) // 8 - 32), 0)
    variance: NDArray[np.float32] = ratio.astype(np.float32) * scales[:, 1:]
    root = ((variance.view(np.uint32) >> 1) + 0x1FC00000).view(np.float32)
    momentum: NDArray[np.float32] = rows[:, 8:40].view(np.int8) * scales[:, :1] * root
    return (momentum if array == "state0" else variance).ravel()


def read_checkpoint(folder: Path, array: str) -> Tensors:
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(text[30:])
    stretch = manifest["checksum_bytes"]
    for name, file in manifest["files"].items():
        data = (folder / name).read_bytes()
        stretches = [data[at : at + stretch] for at in range(0, file["bytes"], stretch)]
        assert len(data) == file["bytes"]
        assert [xxhash.xxh3_64_hexdigest(each) for each in stretches] == file["checksums"]

    in_blocks = array != "weights" and manifest["states_type"] == "moment_block"
    stem = "moments" if in_blocks else array
    parts = [load_file(folder / f"{stem}-{p:05}.safetensors") for p in range(manifest["parts"])]
    tensors = {}
    for name, tensor in manifest["tensors"].items():
        values = np.empty(np.prod(tensor["shape"], dtype=int), np.float32)
        for p, part in enumerate(parts):
            begin = max(0, p * tensor["part_size"] - tensor["offset"])
            end = min(values.size, (p + 1) * tensor["part_size"] - tensor["offset"])
            if begin < end:
                entry = part.pop(f"{name}[{begin}:{end}]")
                if in_blocks:
                    entry = from_moment_blocks(entry, array)[: end - begin]
                values[begin:end] = from_fp24(entry) if entry.dtype == np.uint8 else entry
        tensors[name] = values.reshape(tensor["shape"])
    assert not any(parts), "something is stored twice"
    return tensors


def check_same(actual: Tensors, expected: Tensors, what: str) -> None:
    assert actual.keys() == expected.keys(), what
    for name, wanted in expected.items():
        found = actual[name]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), (what, name)
        assert found.tobytes() == wanted.tobytes(), (what, name)


def main() -> None:
    model = make_model()
    masters = {name: tensor.astype(np.float32) for name, tensor in model.items()}
    layout = [word for name, t in model.items() for word in (name, " ".join(map(str, t.shape)))]
    for write in (write_single, write_sharded):
        with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as output:
            write(model, Path(source))
            subprocess.run([sys.argv[1], source, output, *layout], check=True)
            for dtype in map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16)):
                file = Path(output) / f"{dtype.name}.safetensors"
                rounded = {name: tensor.astype(dtype) for name, tensor in masters.items()}
                check_same(load_file(file), rounded, dtype.name)
                with safe_open(file, "numpy") as opened:
                    assert opened.metadata() == {"format": "pt"}

            checkpoint = Path(output) / "checkpoint-000001-step-1"
            check_same(read_checkpoint(checkpoint, "weights"), masters, "weights")
            for array, value in (("state0", 0.5), ("state1", 0.25)):
                moment = {name: np.full_like(tensor, value) for name, tensor in masters.items()}
                check_same(read_checkpoint(checkpoint, array), moment, array)

            compact = Path(output) / "checkpoint-000002-step-2"
            widened = Path(output) / "checkpoint-000003-step-2"
            for array in ("weights", "state0", "state1"):
                check_same(read_checkpoint(compact, array), read_checkpoint(widened, array), array)
        print(f"{write.__name__}: the same bits")


if __name__ == "__main__":
    main()
