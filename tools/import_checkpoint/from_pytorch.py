"""Reads a model's state_dict and a torch.optim state_dict, and pairs their tensors."""

import json
from argparse import Namespace
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from rule_groups import rule_of
from torch_files import load_safetensors, load_torch
from training_state import (
    Array,
    RefusalError,
    Tensor,
    TrainingState,
    is_dense_float,
    listed,
    state_arrays,
)

# These are the names that Hugging Face's Trainer gives to the weights.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


def load(path: Path, skip_objects: bool) -> dict[str, Any]:
    if path.name.endswith(".index.json"):
        files = sorted(set(json.loads(path.read_text())["weight_map"].values()))
        return {k: v for file in files for k, v in load(path.parent / file, skip_objects).items()}
    if path.suffix == ".safetensors":
        return load_safetensors(path)
    return load_torch(path, skip_objects)


def is_model(members: dict[str, Any]) -> bool:
    values = [value for key, value in members.items() if not str(key).endswith("_extra_state")]
    return any(map(is_dense_float, values)) and not any(isinstance(v, dict) for v in values)


def is_optimizer(members: dict[str, Any]) -> bool:
    return {"state", "param_groups"} <= members.keys()


def find_state_dict(
    members: dict[str, Any], fits: Callable[[dict[str, Any]], bool], key: str | None, what: str
) -> dict[str, Any]:
    """It is the whole file, or one of its entries. An entry may be a list, as Lightning has it."""
    if key is None and fits(members):
        return members
    entries = dict(members)
    for name, value in members.items():
        if isinstance(value, list):
            entries |= {f"{name}.{i}": item for i, item in enumerate(value)}
    found = {str(k): v for k, v in entries.items() if isinstance(v, dict) and fits(v)}
    if not found:
        raise RefusalError(
            f"the file has no {what}'s state_dict among {listed(map(str, members))}; "
            "if the model and the optimizer have a file each, give the latter with --optimizer"
        )
    if key is None and len(found) == 1:
        (key,) = found
    if key not in found:
        raise RefusalError(f"the {what} could be {listed(found)}; choose one with --{what}-key")
    return found[key]


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def place_of(values: Array) -> object:
    """Tied weights are the same view of the same storage, so they have the same place."""
    return (values.ctypes.data, values.shape, values.strides) if values.size else id(values)


def names_in_order(
    groups: list[dict[str, Any]], model: dict[str, Array], flags: Namespace
) -> list[str]:
    """Gives a name to each parameter of each group, since an optimizer knows only positions."""
    count = sum(len(group["params"]) for group in groups)
    if flags.names:
        names = [line.strip() for line in flags.names.read_text().splitlines() if line.strip()]
        fix = "list each parameter of each of its groups once"
        own = [name for group in groups for name in group.get("param_names", [])]
        if moved := [a for a, b in zip(names, own, strict=False) if a != b and a in own]:
            raise RefusalError(
                f"the optimizer's own param_names have {listed(moved)} at other places than "
                f"'{flags.names}' has; leave out --names"
            )
    elif all("param_names" in group for group in groups):
        names = [name for group in groups for name in group["param_names"]]
        fix = "list them with --names"
    elif flags.model_order and len(groups) == 1:
        first_names: dict[object, str] = {}
        for name, values in model.items():
            first_names.setdefault(place_of(values), name)
        names = [name for name in first_names.values() if not matches(name, flags.not_in_optimizer)]
        fix = "name the buffers and other tensors that it lacks with --not-in-optimizer"
    else:
        raise RefusalError(
            "the optimizer knows its parameters only by position; list their names with --names"
            + (", or pass --model-order if it has model.parameters()" if len(groups) == 1 else "")
        )
    if len(names) != count or len(set(names)) != count:
        raise RefusalError(
            f"the optimizer has {count} parameters, but there are {len(names)} names, "
            f"{len(set(names))} of them different ({listed(names)}); {fix}"
        )
    if missing := [name for name in names if name not in model]:
        raise RefusalError(
            f"the model has no floating-point tensor {listed(missing)}; give --names that are "
            f"spelled as its own, such as {listed(model, 3)}"
        )
    return names


def trained_tensor(name: str, weights: Array, group: int, state: dict[str, Any]) -> Tensor:
    arrays = state_arrays(state, name)
    for key, values in arrays.items():
        if values.shape != weights.shape:
            raise RefusalError(
                f"{name} has shape {weights.shape}, but the {key} at its position has "
                f"{values.shape}; check the names' order, and that both files are of one model"
            )
    steps = int(np.asarray(state["step"]).item()) if "step" in state else None
    return Tensor(weights.shape, [weights], group, {k: [v] for k, v in arrays.items()}, steps)


def read_pytorch(flags: Namespace) -> TrainingState:
    source, optimizer_file = flags.source, flags.optimizer or flags.source
    if source.is_dir():
        files = [source / name for name in MODEL_FILES if (source / name).exists()]
        if not files:
            raise RefusalError(
                f"'{source}' has no DeepSpeed checkpoint and none of {listed(MODEL_FILES)}; "
                "name the folder of one checkpoint, or the model's file"
            )
        source, optimizer_file = files[0], flags.optimizer or source / "optimizer.pt"
    if flags.model_order and ".safetensors" in source.name:
        raise RefusalError("a safetensors file does not keep the model's order; use --names")
    saved = load(source, flags.skip_objects)
    entries = find_state_dict(saved, is_model, flags.model_key, "model")
    if optimizer_file != source:
        saved = load(optimizer_file, flags.skip_objects)
    optimizer = find_state_dict(saved, is_optimizer, flags.optimizer_key, "optimizer")

    model = {name: values for name, values in entries.items() if is_dense_float(values)}
    left_out = {name: "not a dense floating-point tensor" for name in entries if name not in model}
    groups = [group for group in optimizer["param_groups"] if group["params"]]
    for group in groups:
        rule_of(group, None)  # This refuses another optimizer before anyone lists names for it.
    slots = [(number, key) for number, group in enumerate(groups) for key in group["params"]]
    tensors = {
        name: trained_tensor(name, model[name], number, optimizer["state"].get(key, {}))
        for name, (number, key) in zip(names_in_order(groups, model, flags), slots, strict=True)
    }
    owners = {place_of(model[name]): name for name in tensors}
    for name, values in model.items():
        if name in tensors:
            continue
        if (owner := owners.setdefault(place_of(values), name)) == name:
            tensors[name] = Tensor(values.shape, [values])
        else:
            left_out[name] = f"tied to {owner}"
    return TrainingState(tensors, groups, left_out)
