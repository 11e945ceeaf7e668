"""Turns a checkpoint of PyTorch, Hugging Face's Trainer or DeepSpeed ZeRO into one of shardstep.

docs/importing.md says what carries over.
"""

import argparse
import contextlib
import resource
import sys
from pathlib import Path
from typing import Any

from checkpoint_writer import as_text, make_manifest, write_checkpoint
from from_deepspeed import deepspeed_folder, read_deepspeed
from from_pytorch import matches, read_pytorch
from rule_groups import RULES, Group, form_groups
from training_state import RefusalError, Tensor, TrainingState, listed

PYTORCH_FLAGS = ("optimizer", "model_key", "optimizer_key", "names", "model_order")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="import_checkpoint", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a torch.save or safetensors file, or a checkpoint's folder")
    add("output", type=Path, help="the folder of the new checkpoint, which must not exist")
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--frozen", metavar="PATTERN", help="freeze these tensors, such as 'base.*'", **repeated)
    add("--drop", metavar="PATTERN", help="leave out these tensors, such as buffers", **repeated)
    add("--strip-prefix", metavar="TEXT", help="take this off the names' start", **repeated)
    add("--rule", choices=RULES, help="the rule, where the file leaves a doubt")
    add("--keep-groups", action="store_true", help="merge no groups")
    add("--step", type=int, help="the steps made so far, which PyTorch's SGD does not count")
    add("--metadata", nargs=2, metavar=("KEY", "VALUE"), help="an entry to store", **repeated)
    add("--skip-objects", action="store_true", help="pass over objects of unknown classes")
    add = parser.add_argument_group("PyTorch and Trainer only").add_argument
    add("--optimizer", type=Path, metavar="FILE", help="the optimizer's file, if it has its own")
    add("--model-key", metavar="KEY", help="the model's entry, if several could be")
    add("--optimizer-key", metavar="KEY", help="the optimizer's entry, if several could be")
    add("--names", type=Path, metavar="FILE", help="the parameters' names in order, one a line")
    add("--model-order", action="store_true", help="the optimizer's one group is in model order")
    add("--not-in-optimizer", metavar="PATTERN", help="what that order leaves out", **repeated)
    return parser.parse_args()


def read(flags: argparse.Namespace) -> TrainingState:
    try:
        if (folder := deepspeed_folder(flags.source)) is None:
            return read_pytorch(flags)
        if given := [f"--{name.replace('_', '-')}" for name in PYTORCH_FLAGS if vars(flags)[name]]:
            raise RefusalError(f"a DeepSpeed checkpoint needs no {listed(given)}; leave that out")
        return read_deepspeed(folder, flags.skip_objects)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RefusalError(
            f"'{flags.source}' is not laid out as PyTorch or DeepSpeed saves ({error!r}); "
            "load it with a recent release of its own library, and save it again"
        ) from error


def select_and_rename(state: TrainingState, flags: argparse.Namespace) -> None:
    names = [*state.tensors, *state.left_out]
    for pattern in (*flags.frozen, *flags.drop, *flags.not_in_optimizer):
        if not any(matches(name, [pattern]) for name in names):
            raise RefusalError(f"'{pattern}' matches no tensor; the names are {listed(names)}")
    for name, tensor in list(state.tensors.items()):
        if matches(name, flags.drop):
            del state.tensors[name]
            state.left_out[name] = "dropped"
        elif matches(name, flags.frozen):
            state.tensors[name] = Tensor(tensor.shape, tensor.weights)
    for prefix in flags.strip_prefix:
        if not any(name.startswith(prefix) for name in state.tensors):
            raise RefusalError(f"no name starts with '{prefix}'; they are {listed(state.tensors)}")
        renamed = {name.removeprefix(prefix): tensor for name, tensor in state.tensors.items()}
        if len(renamed) < len(state.tensors):
            raise RefusalError(f"without '{prefix}' two tensors have one name; --drop one of them")
        state.tensors = renamed


def report(manifest: dict[str, Any], groups: list[Group], left_out: dict[str, str]) -> None:
    """Prints what the optimizer that loads the checkpoint should be built with."""
    for number, group in enumerate(groups):
        fields = group.fields | {"lr": group.initial_lr}
        text = ", ".join(f".{key} = {as_text(value)}" for key, value in fields.items())
        print(f"group {number}: ss::{group.rule}{{{text}}}, now at lr {group.fields['lr']:g}")
    if manifest["settings"]["skip_unused"] == "true":
        print("some tensors missed steps, so set .skip_unused = true")
    kinds: dict[str, list[str]] = {}
    for name, tensor in manifest["tensors"].items():
        kind = "frozen"
        if not tensor["frozen"]:
            kind = "in group {group} with lr_factor {lr_factor} and decay_factor {decay_factor}"
            if tensor["missed_steps"] == manifest["step"] > 0:
                kind += ", never stepped"
        kinds.setdefault(kind.format(**tensor), []).append(name)
    for name, reason in left_out.items():
        kinds.setdefault(f"left out ({reason})", []).append(name)
    for kind, names in kinds.items():
        print(f"{len(names)} {kind}: {listed(names)}")


def main() -> None:
    flags = parse_flags()
    # Each mapped file stays open, and a run of many ranks has more than the usual limit allows.
    with contextlib.suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        if flags.output.exists():
            raise RefusalError(f"'{flags.output}' exists; name a folder that does not")
        state = read(flags)
        select_and_rename(state, flags)
        groups, placements = form_groups(state, flags.rule, flags.keep_groups)
        manifest = make_manifest(state, groups, placements, flags.step, dict(flags.metadata))
        write_checkpoint(flags.output, manifest, state, groups, placements)
    except (RefusalError, OSError) as error:
        sys.exit(f"import_checkpoint: {error}")
    report(manifest, groups, state.left_out)
    print(f"wrote '{flags.output}' at step {manifest['step']}")


if __name__ == "__main__":
    main()
