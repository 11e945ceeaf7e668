"""Writes a checkpoint of one part, as docs/checkpoint-format.md describes it."""

import json
import math
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from rule_groups import Group, Placement
from training_state import FLOATS, Array, RefusalError, Tensor, TrainingState

CHECKSUM_BYTES = 16 << 20
ELEMENTS_AT_ONCE = 1 << 20
# The manifest keeps these fields of a rule among its settings, as text.
OWN_FIELDS = ("momentum", "dampening", "nesterov")


def write_part(path: Path, entries: dict[str, tuple[str, list[Array]]]) -> dict[str, Any]:
    """Each entry has a type and pieces. This returns the manifest's record of the file."""
    header, end = {}, 0
    for name, (kind, pieces) in entries.items():
        if size := sum(piece.size for piece in pieces):
            begin, end = end, end + size * FLOATS[kind].itemsize
            header[f"{name}[0:{size}]"] = {
                "dtype": kind,
                "shape": [size],
                "data_offsets": [begin, end],
            }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("w+b") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for kind, pieces in entries.values():
            for piece in pieces:
                flat = piece.reshape(-1)
                for at in range(0, flat.size, ELEMENTS_AT_ONCE):
                    file.write(flat[at : at + ELEMENTS_AT_ONCE].astype(FLOATS[kind]).tobytes())
        file.seek(0)
        sums = [xxhash.xxh3_64_hexdigest(s) for s in iter(lambda: file.read(CHECKSUM_BYTES), b"")]
    return {"bytes": path.stat().st_size, "checksums": sums}


def weights_type(tensor: Tensor) -> str:
    """Frozen weights of 16 bits stay that small."""
    types = {piece.dtype for piece in tensor.weights} if tensor.param_group is None else set()
    return next((kind for kind in ("BF16", "F16") if types == {FLOATS[kind]}), "F32")


def write_parts(
    folder: Path, state: TrainingState, groups: list[Group], placements: dict[int, Placement]
) -> dict[str, Any]:
    arrays = {"weights": {name: (weights_type(t), t.weights) for name, t in state.tensors.items()}}
    for name, tensor in state.tensors.items():
        if (number := tensor.param_group) is not None:
            first = state.param_groups[number].get("initial_accumulator_value", 0)
            unused = [np.broadcast_to(np.float32(first), math.prod(tensor.shape))]
            for i, key in enumerate(groups[placements[number].group].state_keys):
                arrays.setdefault(f"state{i}", {})[name] = ("F32", tensor.states.get(key, unused))
    files = {f"{array}-00000.safetensors": entries for array, entries in arrays.items()}
    return {name: write_part(folder / name, entries) for name, entries in files.items()}


def count_steps(state: TrainingState, stated: int | None) -> int:
    """SGD does not count. Its one need is to know whether a tensor has had its first step."""
    counted = max(tensor.steps or 0 for tensor in state.tensors.values())
    if stated is not None and stated < counted:
        raise RefusalError(f"the optimizer has made {counted} steps; correct --step {stated}")
    known = stated or counted or state.step
    is_counted = any(tensor.steps is not None for tensor in state.tensors.values())
    has_states = any(tensor.states for tensor in state.tensors.values())
    return known or int(has_states and not is_counted)


def tensor_record(
    tensor: Tensor, step: int, groups: list[Group], placements: dict[int, Placement]
) -> dict[str, Any]:
    size = math.prod(tensor.shape)
    record = {"shape": tensor.shape, "frozen": True, "offset": 0, "part_size": max(size, 1)}
    if tensor.param_group is None:
        return record
    placement = placements[tensor.param_group]
    if (steps := tensor.steps) is None:
        steps = step if tensor.states or not groups[placement.group].state_keys else 0
    trained = {"frozen": False, "missed_steps": step - steps, "matrix": "[out, in]"}
    return record | trained | vars(placement)


def group_record(group: Group) -> dict[str, Any]:
    return {
        "rule": group.rule,
        "states": len(group.state_keys),
        "states_type": "fp32",
        "hyperparameters": {k: v for k, v in group.fields.items() if k not in OWN_FIELDS},
        "initial_lr": group.initial_lr,
    }


def as_text(value: float) -> str:
    """A load compares settings as the text that C++ makes of them, which is the shortest."""
    if isinstance(value, bool):
        return str(value).lower()
    plain = np.format_float_positional(float(value), trim="-")
    return min(plain, np.format_float_scientific(float(value), trim="-"), key=len)


def make_manifest(
    state: TrainingState,
    groups: list[Group],
    placements: dict[int, Placement],
    stated_step: int | None,
    metadata: dict[str, str],
) -> dict[str, Any]:
    step = count_steps(state, stated_step)
    tensors = {n: tensor_record(t, step, groups, placements) for n, t in state.tensors.items()}
    settings: dict[str, float] = {
        "skip_unused": any(tensor.get("missed_steps") for tensor in tensors.values())
    }
    if state.max_grad_norm is not None:
        settings["max_grad_norm"] = state.max_grad_norm
    for number, group in enumerate(groups):
        suffix = f" of group {number}" if len(groups) > 1 else ""
        settings |= {k + suffix: v for k, v in group.fields.items() if k in OWN_FIELDS}
    return {
        "format": "shardstep checkpoint",
        **group_record(groups[0]),
        "other_groups": [group_record(group) for group in groups[1:]],
        "weights_type": "fp32",
        "ema_updates": 0,
        "step": step,
        "loss_scaler": None,
        "rounding_seed": "0" * 16,
        "run": {"id": secrets.token_hex(8), "began_unnamed": False},
        "settings": {name: as_text(value) for name, value in settings.items()},
        "parts": 1,
        "checksum_bytes": CHECKSUM_BYTES,
        "metadata": metadata,
        "tensors": tensors,
    }


def sealed(manifest: dict[str, Any]) -> str:
    rest = '", "version": 3,' + json.dumps(manifest, indent=1, allow_nan=False)[1:] + "\n"
    return '{"checksum": "' + xxhash.xxh3_64_hexdigest(rest.encode()) + rest


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_checkpoint(
    output: Path,
    manifest: dict[str, Any],
    state: TrainingState,
    groups: list[Group],
    placements: dict[int, Placement],
) -> None:
    """The folder gets its name only when all of it is on the disk."""
    draft = output.with_name(f"{output.name}.partial")
    if draft.exists():
        raise RefusalError(f"'{draft}' exists; remove it unless another import is writing it")
    draft.mkdir(parents=True)
    try:
        files = write_parts(draft, state, groups, placements)
        (draft / "manifest.json").write_text(sealed(manifest | {"files": files}))
        for path in (*draft.iterdir(), draft):
            sync(path)
        draft.rename(output)
    except BaseException:
        shutil.rmtree(draft)
        raise
    sync(output.parent)
