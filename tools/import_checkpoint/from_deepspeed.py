"""Reads a DeepSpeed ZeRO checkpoint, and finds each tensor's pieces in the ranks' flat arrays."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch_files import load_torch
from training_state import Array, RefusalError, Tensor, TrainingState, is_dense_float, state_arrays

Saved = dict[str, Any]
OTHER_LAYOUTS = {
    "tensor or pipeline parallelism": r"mp_rank_(?!00_)\d+_",
    "pipeline parallelism": r"^layer_\d+-model",
    "expert parallelism": r"expert_\d+_mp_rank|^expp_rank_",
    "offload to NVMe": r"^offloaded_tensors$",
}


def deepspeed_folder(source: Path) -> Path | None:
    if (source / "latest").is_file():
        return source / (source / "latest").read_text().strip()
    return source if any(source.glob("*mp_rank_*_states.pt")) else None


def refuse_layout(what: str) -> RefusalError:
    return RefusalError(
        f"the checkpoint was saved with {what}, and only plain ZeRO can be imported; save it "
        "without that, or merge its weights with DeepSpeed and take them with load_weights"
    )


def refuse_mixture(what: str) -> RefusalError:
    return RefusalError(f"{what}, so the files are not all of one save; copy the folder again")


def rank_file(folder: Path, rank: int, kind: str, skip_objects: bool) -> Saved:
    name = f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"
    paths = [path for path in (folder / name, folder / f"bf16_{name}") if path.exists()]
    if len(paths) > 1:
        raise refuse_mixture(f"'{folder}' has both {name} and bf16_{name}")
    if not paths:
        raise RefusalError(
            f"'{folder}' lacks rank {rank}'s [bf16_]{name}; "
            "collect the files of every rank of a run with ZeRO at stage 1, 2 or 3"
        )
    return load_torch(paths[0], skip_objects)


def cut(pieces: list[Array], begin: int, size: int) -> list[Array]:
    """Gives `size` elements of the joined pieces from `begin` on, without joining them."""
    found = []
    for piece in pieces:
        if begin < piece.size and size > 0:
            found.append(piece.reshape(-1)[begin : begin + size])
            size -= found[-1].size
        begin = max(0, begin - piece.size)
    if size > 0:
        raise refuse_mixture("the ranks have fewer elements than the model")
    return found


def unflatten(
    flats: list[Array], sizes: list[int], paddings: list[int] | None, is_stage3: bool
) -> list[list[Array]]:
    """Gives each tensor's pieces, from each rank's share of one flat array."""
    tensors, offset, ranks = [], 0, len(flats)
    for size, padding in zip(sizes, paddings or [0] * len(sizes), strict=True):
        if is_stage3:  # Every rank has an equal share of every tensor.
            share = -(-size // ranks)
            tensors.append(cut([p for flat in flats for p in cut([flat], offset, share)], 0, size))
            offset += share
        else:  # The tensors lie end to end, and the ranks divide the whole.
            tensors.append(cut(flats, offset, size))
            offset += size + padding
    spare = sum(flat.size for flat in flats) - offset * (ranks if is_stage3 else 1)
    if spare >= 2 * ranks:
        raise refuse_mixture("the ranks have more elements than the model")
    return tensors


def trained_tensors(
    ranks: list[Saved], optimizers: list[Saved], param_shapes: list[Saved], is_stage3: bool
) -> dict[str, Tensor]:
    """The base optimizer sees one flat parameter for each entry of `param_shapes`."""
    groups = optimizers[0]["param_groups"]
    slots = [(number, key) for number, group in enumerate(groups) for key in group["params"]]
    if len(slots) != len(param_shapes):
        raise refuse_mixture("the model and the optimizer have different groups")
    weights_key = "fp32_flat_groups" if is_stage3 else "single_partition_of_fp32_groups"
    all_paddings = ranks[0].get("param_alignment_paddings") or [None] * len(slots)
    tensors = {}
    for flat, (number, key) in enumerate(slots):
        states = [optimizer["state"].get(key, {}) for optimizer in optimizers]
        counts = [state.get("step", groups[number].get("step")) for state in states]
        steps = {None if count is None else int(np.asarray(count).item()) for count in counts}
        if len(steps) > 1:
            raise refuse_mixture("the ranks have made different numbers of steps")
        shapes, (step,) = param_shapes[flat], steps
        layout = [math.prod(shape) for shape in shapes.values()], all_paddings[flat], is_stage3
        weights = unflatten([rank[weights_key][flat] for rank in ranks], *layout)
        pieces = {
            kind: unflatten([state[kind] for state in states], *layout)
            for kind in state_arrays(states[0], f"group {number}")
        }
        for i, (name, shape) in enumerate(shapes.items()):
            own = {kind: each[i] for kind, each in pieces.items()}
            tensors[name] = Tensor(shape, weights[i], number, own, step)
    return tensors


def add_untrained(state: TrainingState, models: list[Saved], is_stage3: bool) -> None:
    """At stage 3 the module has only placeholders for its parameters, but whole buffers."""
    model = models[0]
    for name, values in model["module"].items():
        if name in state.tensors:
            continue
        if name in model["shared_params"]:
            state.left_out[name] = f"tied to {model['shared_params'][name]}"
        elif not is_dense_float(values):
            state.left_out[name] = "not a dense floating-point tensor"
        elif not is_stage3 or name in model["buffer_names"]:
            state.tensors[name] = Tensor(values.shape, [values])
        elif (shape := (model.get("frozen_param_shapes") or {}).get(name)) is not None:
            fragments = [each["frozen_param_fragments"][name] for each in models]
            state.tensors[name] = Tensor(shape, cut(fragments, 0, math.prod(shape)))
        else:
            state.left_out[name] = "DeepSpeed did not save its values"


def add_settings(state: TrainingState, zero: Saved, model: Saved) -> None:
    state.step = model["global_steps"] - model["skipped_steps"]
    config = model["ds_config"] if isinstance(model.get("ds_config"), dict) else {}
    state.max_grad_norm = zero.get("clip_grad", config.get("gradient_clipping"))
    optimizer = config.get("optimizer") or {}
    if (kind := optimizer.get("type", "").lower()) in ("adam", "adamw"):
        # DeepSpeed's "Adam" is AdamW unless the config says otherwise.
        is_decoupled = kind == "adamw" or optimizer.get("params", {}).get("adam_w_mode", True)
        state.adam_kind = "adamw" if is_decoupled else "adam"
    if zero.get("dynamic_loss_scale"):
        state.left_out["the loss scale"] = "it starts again from its initial value"


def read_deepspeed(folder: Path, skip_objects: bool) -> TrainingState:
    for what, pattern in OTHER_LAYOUTS.items():
        if any(re.search(pattern, path.name) for path in folder.iterdir()):
            raise refuse_layout(what)

    def zero_state(rank: int) -> Any:  # noqa: ANN401
        return rank_file(folder, rank, "optim", skip_objects)["optimizer_state_dict"]

    zero = zero_state(0)
    is_stage3 = "fp32_flat_groups" in zero
    counts = set(np.ravel(zero["partition_count"]).tolist())
    if len(counts) > 1 or zero.get("ds_zero_partition_groups"):
        raise refuse_layout("expert parallelism")
    ranks = [zero, *map(zero_state, range(1, counts.pop()))]
    key = "optimizer_state_dict" if is_stage3 else "base_optimizer_state"
    optimizers = [rank[key] for rank in ranks]
    if isinstance(optimizers[0], list):
        raise refuse_layout("elastic_checkpoint")

    if is_stage3:
        models = [rank_file(folder, rank, "model", skip_objects) for rank in range(len(ranks))]
    else:
        models = [load_torch(folder / "mp_rank_00_model_states.pt", skip_objects)]
    model = models[0]
    degrees = model.get("checkpoint_parallel_dimensions", {})
    if degrees.get("pp_degree", 1) > 1 or model["module"] is None:
        raise refuse_layout("pipeline parallelism")
    if degrees.get("tp_degree", 1) > 1 or model.get("mp_world_size", 1) > 1:
        raise refuse_layout("tensor parallelism")
    if model.get("ds_autoep_layers"):
        raise refuse_layout("expert parallelism")

    tensors = trained_tensors(ranks, optimizers, model["param_shapes"], is_stage3)
    state = TrainingState(tensors, optimizers[0]["param_groups"], {})
    add_untrained(state, models, is_stage3)
    add_settings(state, zero, model)
    return state
