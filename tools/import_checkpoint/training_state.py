"""What the readers of other formats hand to the writer of a checkpoint."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FLOATS: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}


class RefusalError(Exception):
    """The input cannot be imported. The message gives the cause and the fix."""


@dataclass
class Tensor:
    """Its values are lists of pieces to join. Those are views of mapped files, and cost nothing."""

    shape: tuple[int, ...]
    weights: list[Array]
    # This counts the optimizer's `param_groups`. A frozen tensor has none.
    param_group: int | None = None
    # These have the optimizer's own keys. A tensor that never had a gradient may have none.
    states: dict[str, list[Array]] = field(default_factory=dict)
    # This is None if the optimizer does not count.
    steps: int | None = None


@dataclass
class TrainingState:
    tensors: dict[str, Tensor]
    param_groups: list[dict[str, Any]]
    # Whatever the source has and the checkpoint will lack has its reason here.
    left_out: dict[str, str]
    # The rest is known only if something outside the optimizer recorded it.
    step: int | None = None
    adam_kind: str | None = None
    max_grad_norm: float | None = None


def is_dense_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in FLOATS.values()


def state_arrays(state: dict[str, Any], owner: str) -> dict[str, Array]:
    """Gives the arrays of one parameter's entry in an optimizer's `state`."""
    arrays = {key: value for key, value in state.items() if key != "step" and value is not None}
    if others := [key for key, value in arrays.items() if not is_dense_float(value)]:
        raise RefusalError(
            f"the states {listed(others)} of {owner} are not dense floating-point tensors; sparse "
            "and quantized states cannot be imported, so take the weights alone with load_weights"
        )
    return arrays


def listed(names: Iterable[str], most: int = 8) -> str:
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most} more" if len(every) > most else "")
