"""The ways to take a step of SGD, LAMB or sparse Adagrad with PyTorch."""

import math
from collections.abc import Callable
from functools import partial

import torch
from problem import ADAGRAD_EPS, ADAM_BETAS, LR, STEP
from torch.optim.adagrad import adagrad
from torch.optim.sgd import sgd

DECAY = 0.1
MOMENTUM = 0.9
LAMB_EPS = 1e-6

Run = Callable[[], object]
Tensors = list[torch.Tensor]


def sgd_steps(w: Tensors, g: Tensors, buffers: Tensors) -> dict[str, Run]:
    """The function behind torch.optim.SGD, without the class's overhead."""
    settings = {"lr": LR, "weight_decay": DECAY, "momentum": MOMENTUM if buffers else 0.0}
    flags = {"dampening": 0.0, "nesterov": False, "maximize": False}
    step = partial(sgd, w, g, buffers or [None] * len(w), **settings, **flags)
    return {"fused": partial(step, fused=True), "foreach": partial(step, foreach=True)}


def foreach_lamb(w: Tensors, g: Tensors, m: Tensors, v: Tensors, scratch: Tensors) -> None:
    """PyTorch has no LAMB. This is the paper's update in few passes and with no allocation."""
    beta1, beta2 = ADAM_BETAS
    root = math.sqrt(1 - beta2**STEP)
    factor = root / (1 - beta1**STEP)  # `scratch` gets the direction divided by this.
    torch._foreach_lerp_(m, g, 1 - beta1)
    torch._foreach_mul_(v, beta2)
    torch._foreach_addcmul_(v, g, g, 1 - beta2)
    for u, mean, squares in zip(scratch, m, v, strict=True):  # foreach operators have no `out`
        torch.div(mean, torch.sqrt(squares, out=u).add_(LAMB_EPS * root), out=u)
    torch._foreach_add_(scratch, w, alpha=DECAY / factor)
    for weights, u in zip(w, scratch, strict=True):  # `dot` is faster than `_foreach_norm`
        weights.add_(u, alpha=-LR * math.sqrt(weights.dot(weights) / u.dot(u)))


def sparse_adagrad(w: torch.Tensor, s: torch.Tensor, rows: torch.Tensor, g: torch.Tensor) -> None:
    """The function behind torch.optim.Adagrad, on a gradient as an embedding leaves it."""
    gradient = torch.sparse_coo_tensor(rows[None], g, w.shape)
    settings = {"lr": LR, "lr_decay": 0, "eps": ADAGRAD_EPS, "weight_decay": 0, "maximize": False}
    adagrad([w], [gradient], [s], [torch.tensor(STEP - 1.0)], has_sparse_grad=True, **settings)


def indexed_adagrad(w: torch.Tensor, s: torch.Tensor, rows: torch.Tensor, g: torch.Tensor) -> None:
    """The same update by hand, with dense operators on the gathered rows."""
    unique, places = rows.unique(return_inverse=True)
    sums = g.new_zeros(len(unique), g.shape[1]).index_add_(0, places, g)
    squares = s.index_select(0, unique).addcmul_(sums, sums)
    s.index_copy_(0, unique, squares)
    moved = w.index_select(0, unique).addcdiv_(sums, squares.sqrt_().add_(ADAGRAD_EPS), value=-LR)
    w.index_copy_(0, unique, moved)
