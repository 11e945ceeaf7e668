"""importing.py PROGRAM: runs of PyTorch and DeepSpeed go on in shardstep as they did at home.

PROGRAM is resume_imported. tests/fixtures/make_foreign_checkpoints.py made the checkpoints.
"""

import json
import pickle
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
from interchange import read_checkpoint
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(sys.argv[1]).resolve()
OUTPUT = Path("imported")
# A step moves a weight by about 0.01, and the two sides differ only in their roundings.
TOLERANCE = 1e-6

ADAMW = "adamw/both.pt --strip-prefix module. --frozen *base.*"
ADAM = "adam/model.pt --optimizer adam/optimizer.pt"
IN_ORDER = "{0}/model.pt --optimizer {0}/optimizer.pt --model-order"
LACKING = "--not-in-optimizer base.* --not-in-optimizer running"
TRAINER = "trainer --names trainer/names.txt"
RUNS = {
    "adamw": ADAMW,
    "adam": f"{ADAM} --names adam/names.txt --frozen base.*",
    "sgd": f"{IN_ORDER.format('sgd')} {LACKING} --step 3",
    "momentum_sgd": f"{IN_ORDER.format('momentum_sgd')} {LACKING} --step 3",
    "adagrad": f"{IN_ORDER.format('adagrad')} {LACKING}",
    "trainer": TRAINER,
    **{
        f"zero{stage}_{kind}": f"zero{stage}_{kind}" for stage in "123" for kind in ("fp32", "bf16")
    },
    "zero2_lion": "zero2_lion/global_step3",
}


def run_importer(arguments: str) -> subprocess.CompletedProcess[str]:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    source, *flags = arguments.split()
    command = [sys.executable, str(ROOT / "tools/import_checkpoint"), source, str(OUTPUT), *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def imported(arguments: str, *said: str) -> Any:  # noqa: ANN401
    """Gives the new checkpoint's manifest."""
    done = run_importer(arguments)
    assert done.returncode == 0, (arguments, done.stderr)
    assert all(words in done.stdout for words in said), done.stdout
    return json.loads((OUTPUT / "manifest.json").read_text())


def refused(arguments: str, cause: str) -> None:
    done = run_importer(arguments)
    assert done.returncode == 1 and done.stderr.startswith("import_checkpoint: "), done
    assert cause in done.stderr, (arguments, done.stderr)
    assert not list(Path().glob(f"{OUTPUT}*")), arguments


def resume(job: dict[str, Any]) -> Any:  # noqa: ANN401
    done = subprocess.run(
        [PROGRAM, OUTPUT], input=json.dumps(job), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def job_of(case: str) -> Any:  # noqa: ANN401
    return json.loads(Path(case, "job.json").read_text())


def check_goes_on(arguments: str, job: dict[str, Any], step: int = 3) -> None:
    imported(arguments)
    result = resume(job)
    # The job states the original's rules and factors, so a warning means that one was misread.
    assert (result["warnings"], result["step"]) == ([], step), (arguments, result)
    errors = [np.subtract(result["weights"][name], w) for name, w in job["weights"].items()]
    largest = np.abs(np.concatenate(errors)).max()
    print(f"{arguments.split()[0]}: the weights differ by at most {largest:.1e}")
    assert largest <= TOLERANCE, arguments


def check_flags() -> None:
    job = job_of("adamw")
    job["groups"].append(["adamw", 0.006, 0.8, 0.9, 1e-3, 0])
    for tensor in job["tensors"].values():
        if tensor.pop("lr_factor", None):
            tensor |= {"group": 1, "decay_factor": 1}
    check_goes_on(f"{ADAMW} --keep-groups", job)
    check_goes_on(RUNS["momentum_sgd"].removesuffix(" --step 3"), job_of("momentum_sgd"), step=1)

    said = ("(tied to module.embed.weight): module.head.weight", "never stepped: rare.weight")
    manifest = imported(f"{ADAMW} --drop *.running --metadata batches 3", *said)
    assert "running" not in manifest["tensors"] and manifest["metadata"] == {"batches": "3"}

    # As if a schedule held the first group alone at a rate of 0, which must not become its factor.
    merged = imported(TRAINER)
    rate = b"G" + struct.pack(">d", merged["hyperparameters"]["lr"])
    edit_pickle("trainer/optimizer.pt", "odd.pt", rate, b"G" + bytes(8), count=1)
    apart = imported(f"{TRAINER} --optimizer odd.pt")
    assert (len(merged["other_groups"]), len(apart["other_groups"])) == (0, 1)
    assert {tensor.get("lr_factor", 1) for tensor in apart["tensors"].values()} == {1}

    imported(RUNS["zero1_fp32"])
    (warning,) = resume(job_of("zero1_fp32") | {"max_grad_norm": 0})["warnings"]
    assert "max_grad_norm = 1;" in warning


def check_trainer_shards() -> None:
    weights = load_file("trainer/model.safetensors")
    Path("trainer/model.safetensors").unlink()
    weights["long"] = np.arange(5_000_001, dtype=np.float32)  # It spans two checksums.
    weights["half"] = np.ones((2, 3), np.float16)
    weights["empty"] = np.zeros((0, 2), np.float32)
    files = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({k: v for k, v in weights.items() if files[k] == file}, Path("trainer", file))
    Path("trainer/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    imported(TRAINER)
    found = read_checkpoint(OUTPUT, "weights")
    assert all(np.array_equal(found[name], values) for name, values in weights.items())
    job = job_of("trainer")
    job["tensors"] |= {n: {"shape": weights[n].shape, "frozen": True} for n in ("half", "empty")}
    check_goes_on(f"{TRAINER} --drop long", job)
    cut_short(Path("trainer/model-1.safetensors"))
    refused(TRAINER, "model-1.safetensors' is damaged")


def cut_short(file: Path) -> None:
    file.write_bytes(file.read_bytes()[:-40])


def edit_pickle(source: str, target: str, old: bytes, new: bytes, count: int = -1) -> None:
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (pickled,) = (name for name in members if name.endswith("/data.pkl"))
    assert old in members[pickled]
    members[pickled] = members[pickled].replace(old, new, count)
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def check_nothing_runs() -> None:
    """The pickle gains an entry that makes a folder when an ordinary unpickler reads it."""
    key = b"X\x04\0\0\0loss"
    for call in (b"cos\nmkdir\n(Vran\ntR", b"cbuiltins\nexec\n(Vimport os; os.mkdir('ran')\ntR"):
        pickle.loads(call + b".")
        Path("ran").rmdir()
        edit_pickle("adamw/both.pt", "calls.pt", key, b"Vextra\n" + call + key)
        refused("calls.pt", "asks to call")
        imported("calls.pt --skip-objects")
        assert not Path("ran").exists()


def check_pytorch_refusals() -> None:
    for name in ("amsgrad", "maximize"):
        refused(f"refused/{name}.pt", f"{name}=True")
    for name in ("adamax", "muon", "nadam", "radam", "rmsprop"):
        refused(f"refused/{name}.pt", "only Adam, AdamW")
    refused("refused/unclear.pt", "could be model, ema; choose one with --model-key")
    refused("refused/unclear.pt --model-key ema", "pass --rule adam or adamw")
    assert imported("refused/unclear.pt --model-key ema --rule adamw")["rule"] == "adamw"
    refused(f"{ADAMW} --rule adam", "is adamw, not adam")
    refused(f"{ADAMW} --step 2", "has made 3 steps")
    refused(f"{ADAMW} --drop typo", "'typo' matches no tensor")
    refused(f"{ADAMW} --strip-prefix typo", "no name starts with 'typo'")
    refused(f"{ADAMW} --frozen *", "no tensor is left")
    edit_pickle("adamw/both.pt", "odd.pt", b"capturable", b"cautiously")
    refused("odd.pt", "also has the settings cautiously")
    edit_pickle("adamw/both.pt", "odd.pt", b"exp_avg_sq", b"exp_avg_v2")
    refused("odd.pt", "keeps exp_avg, exp_avg_v2")
    edit_pickle("adamw/both.pt", "odd.pt", b"cargparse\n", b"ctorch.distributed.tensor\n")
    refused("odd.pt", "shards of FSDP")
    edit_pickle("adamw/both.pt", "odd.pt", b"\nscalar\n", b"\nvector\n")
    refused("odd.pt", "lr is not a finite number")

    refused(ADAM, "only by position")
    refused(f"{ADAM} --model-order", "only by position")
    refused(IN_ORDER.format("adagrad"), "has 5 parameters, but there are 7 names")
    refused(f"{IN_ORDER.format('adagrad')} --drop embed.* --drop up.*", "there are 7 names")
    refused("trainer --model-order", "does not keep the model's order")
    names = Path("adam/names.txt").read_text().split()
    for wrong, cause in (
        (names[::-1], "has shape (2,), but the exp_avg at its position has (7, 3)"),
        (names[:-1] + names[:1], "5 of them different"),
        (["typo", *names[1:]], "no floating-point tensor typo"),
    ):
        Path("wrong.txt").write_text("\n".join(wrong))
        refused(f"{ADAM} --names wrong.txt", cause)
    Path("wrong.txt").write_text("\n".join(f"module.{name}" for name in names[::-1]))
    refused(f"{ADAMW} --names wrong.txt", "own param_names have")

    refused("adam/model.pt", "no optimizer's state_dict")
    refused("absent.pt", "No such file")
    refused("refused", "has no DeepSpeed checkpoint")
    Path("odd.pt").write_bytes(Path("adamw/both.pt").read_bytes().replace(b"gain", b"grin"))
    refused("odd.pt", "does not match its checksum")
    cut_short(Path("adam/optimizer.pt"))
    refused(RUNS["adam"], "optimizer.pt' is damaged")


def check_deepspeed_refusals() -> None:
    refused("zero2_fp32 --model-order", "needs no --model-order")
    folder = Path("zero2_fp32/global_step3")
    for name, cause in (
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_states.pt", "with pipeline parallelism"),
        ("layer_0_expert_0_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe"),
    ):
        (folder / name).touch()
        refused("zero2_fp32", cause)
        (folder / name).unlink()
    second = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    edit_pickle(f"{folder}/{second}", f"{folder}/{second}", b"K\x03", b"K\x02")
    refused("zero2_fp32", "not all of one save")
    (folder / second).unlink()
    refused("zero2_fp32", "lacks rank 1's")
    Path("zero3_fp32/global_step3/zero_pp_rank_1_mp_rank_00_model_states.pt").unlink()
    refused("zero3_fp32", "lacks rank 1's")


def check_output_is_whole() -> None:
    command = [sys.executable, str(ROOT / "tools/import_checkpoint"), "zero1_fp32"]
    done = subprocess.run([*command, "adam"], capture_output=True, text=True, check=False)
    assert "'adam' exists" in done.stderr and not Path("adam/manifest.json").exists()
    # The arrays' files fit in this limit on a file's size, and the manifest does not.
    limited = ["prlimit", "--fsize=1024", *command, "cut"]
    done = subprocess.run(limited, capture_output=True, text=True, check=False)
    assert "File too large" in done.stderr and not list(Path().glob("cut*")), done


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        with tarfile.open(ROOT / "tests/fixtures/foreign_checkpoints.tar.xz") as archive:
            archive.extractall()
        for case, arguments in RUNS.items():
            check_goes_on(arguments, job_of(case))
        check_flags()
        check_nothing_runs()
        check_output_is_whole()
        # These damage the fixtures, so they come last.
        check_pytorch_refusals()
        check_deepspeed_refusals()
        check_trainer_shards()
    print("bad input is refused")


if __name__ == "__main__":
    main()
