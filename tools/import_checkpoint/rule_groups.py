"""Turns an optimizer's param_groups into shardstep's rules, groups and factors."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from training_state import RefusalError, TrainingState, listed

ADAM_FIELDS = ("lr", "beta1", "beta2", "eps", "weight_decay")
# Each rule has its fields, and then the optimizer's keys for its states, in shardstep's order.
RULES = {
    "adam": (ADAM_FIELDS, ("exp_avg", "exp_avg_sq")),
    "adamw": (ADAM_FIELDS, ("exp_avg", "exp_avg_sq")),
    "lion": (("lr", "beta1", "beta2", "weight_decay"), ("exp_avg",)),
    "adagrad": (("lr", "eps", "weight_decay", "lr_decay"), ("sum",)),
    "sgd": (("lr", "weight_decay"), ()),
    "momentum_sgd": (
        ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
        ("momentum_buffer",),
    ),
}
# shardstep computes only what an optimizer does with these values.
REQUIRED = {"amsgrad": False, "maximize": False, "bias_correction": True}
# These keys are read below, or have no say in the arithmetic of a step.
KNOWN_KEYS = {
    *(field for fields, _ in RULES.values() for field in fields),
    *REQUIRED,
    *("betas", "decoupled_weight_decay", "initial_accumulator_value", "params", "param_names"),
    *("capturable", "differentiable", "foreach", "fused", "name", "step"),
    *("base_momentum", "initial_lr", "max_lr", "max_momentum", "min_lr", "swa_lr"),
}


@dataclass
class Group:
    rule: str
    fields: dict[str, float]
    initial_lr: float

    @property
    def state_keys(self) -> tuple[str, ...]:
        return RULES[self.rule][1]


@dataclass
class Placement:
    """This is where the tensors of one of the `param_groups` go."""

    group: int
    lr_factor: float
    decay_factor: float


def refuse_optimizer(what: str) -> RefusalError:
    return RefusalError(
        f"the optimizer {what}, and only Adam, AdamW, Lion, Adagrad and SGD can be imported; "
        "take the weights alone with load_weights"
    )


def rule_of(group: dict[str, Any], adam_kind: str | None) -> str | None:
    """A state_dict does not name its class, so its keys must tell. None is either kind of Adam."""
    if {"betas", "eps"} <= group.keys():
        is_lamb = group.keys() & {"max_coeff", "max_grad_norm", "trust_clip"}
        if group.keys() & {"amsgrad", "bias_correction"} and not is_lamb:
            if "decoupled_weight_decay" in group:
                return "adamw" if group["decoupled_weight_decay"] else "adam"
            return adam_kind
    elif "betas" in group:
        return "lion"
    elif "lr_decay" in group:
        return "adagrad"
    elif "dampening" in group:
        return "momentum_sgd" if group["momentum"] else "sgd"
    raise refuse_optimizer(f"has the settings {listed(sorted(group.keys() - {'params'}), 20)}")


def setting(group: dict[str, Any], key: str) -> float:
    """It may have been saved as a tensor of one element."""
    value = group.get(key)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise RefusalError(f"the optimizer's {key} is not a finite number; save it again with one")
    return value


def read_group(group: dict[str, Any], adam_kind: str | None, stated: str | None) -> Group:
    rule = rule_of(group, adam_kind or (stated if stated in ("adam", "adamw") else None))
    if rule is None:
        raise RefusalError("the file could be of Adam or of AdamW; pass --rule adam or adamw")
    if stated not in (None, rule):
        raise RefusalError(f"the optimizer is {rule}, not {stated}; correct --rule")
    for key, required in REQUIRED.items():
        if bool(group.get(key, required)) != required:
            raise RefusalError(
                f"the optimizer has {key}={group[key]}, which shardstep does not compute; "
                "take the weights alone with load_weights"
            )
    if (unknown := sorted(group.keys() - KNOWN_KEYS)) and stated is None:
        raise RefusalError(
            f"the optimizer looks like {rule} but also has the settings {listed(unknown)}; "
            f"pass --rule {rule} if they have no say in a step"
        )
    values = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    fields = {key: setting(values, key) for key in RULES[rule][0]}
    return Group(rule, fields, setting(values, "initial_lr" if "initial_lr" in group else "lr"))


def ratio(value: float, base: float) -> float:
    """A ratio within rounding of a short decimal becomes that decimal, which a user can type."""
    exact = value / base if base else 1.0
    short = float(f"{exact:.6g}")
    return short if math.isclose(short, exact, rel_tol=1e-12) else exact


def merge(members: list[Group]) -> tuple[Group, list[tuple[float, float]]]:
    """Gives one group, with the first rate and decay that are not 0, and each member's factors."""
    rates = [member.initial_lr for member in members]
    lead = next((i for i, rate in enumerate(rates) if rate), 0)
    decays = [member.fields["weight_decay"] for member in members]
    decay = next(filter(None, decays), 0.0)
    merged = replace(members[lead], fields=members[lead].fields | {"weight_decay": decay})
    pairs = zip(rates, decays, strict=True)
    return merged, [(ratio(lr, rates[lead]), ratio(its, decay)) for lr, its in pairs]


def form_groups(
    state: TrainingState, stated: str | None, keep_groups: bool
) -> tuple[list[Group], dict[int, Placement]]:
    """Groups that differ only in rate and decay become one. The placements are by param_group."""
    used = sorted({t.param_group for t in state.tensors.values() if t.param_group is not None})
    if not used:
        raise RefusalError("no tensor is left to train; check --frozen and --drop")
    alike: dict[object, dict[int, Group]] = {}
    for number in used:
        group = read_group(state.param_groups[number], state.adam_kind, stated)
        rest = [value for key, value in group.fields.items() if key not in ("lr", "weight_decay")]
        # A factor lasts, so it suits only groups whose schedules have scaled their rates alike.
        progress = f"{ratio(group.fields['lr'], group.initial_lr):.9g}"
        alike.setdefault(number if keep_groups else (group.rule, progress, *rest), {})[number] = (
            group
        )
    groups: list[Group] = []
    placements = {}
    for members in alike.values():
        merged, factors = merge(list(members.values()))
        for number, pair in zip(members, factors, strict=True):
            placements[number] = Placement(len(groups), *pair)
        groups.append(merged)

    for name, tensor in state.tensors.items():
        if tensor.param_group is not None and tensor.states:
            group = groups[placements[tensor.param_group].group]
            # DeepSpeed's Lion for CPUs allocates a second moment that it never uses.
            keys = tensor.states.keys() - ({"exp_avg_sq"} if group.rule == "lion" else set())
            if keys != set(group.state_keys):
                raise refuse_optimizer(f"keeps {listed(tensor.states)} for {name}")
    return groups, placements
