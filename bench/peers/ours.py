"""shardstep, through bridge.cpp."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import torch
from problem import LR, NORM_LIMIT, STEP, Problem, Sequence


class StepCall(ctypes.Structure):
    _fields_ = (
        ("rule", ctypes.c_char_p),
        ("precision", ctypes.c_char_p),
        ("threads", ctypes.c_int),
        ("step", ctypes.c_int64),
        ("lr", ctypes.c_double),
        ("weight_decay", ctypes.c_double),
        ("norm_limit", ctypes.c_double),
        ("size", ctypes.c_size_t),
        ("weights", ctypes.c_void_p),
        ("working", ctypes.c_void_p),
        ("gradient", ctypes.c_void_p),
        ("states", ctypes.c_void_p * 2),
    )


class Shardstep:
    def __init__(self, bridge: Path) -> None:
        self._library = ctypes.CDLL(str(bridge))
        self._library.bridge_step.restype = ctypes.c_char_p
        self._library.bridge_isa.restype = ctypes.c_char_p
        self._library.bridge_allocate.restype = ctypes.c_void_p
        self.isa: str = self._library.bridge_isa().decode()

    def allocate(self, size: int) -> torch.Tensor:
        """Bytes from shardstep's allocator, so that the peers get its huge pages too."""
        address = self._library.bridge_allocate(ctypes.c_size_t(size))
        if address is None:
            raise SystemExit(f"error: cannot allocate {size} bytes; lower --parameters")
        memory = (ctypes.c_byte * size).from_address(address)
        return torch.frombuffer(memory, dtype=torch.uint8).zero_()

    def sequence(self, threads: int, clips: bool = True) -> Sequence:
        def bind(problem: Problem) -> Callable[[], None]:
            call = StepCall(
                rule=problem.rule.encode(),
                precision=problem.precision.encode(),
                threads=threads,
                step=STEP,
                lr=LR,
                weight_decay=problem.decay,
                norm_limit=NORM_LIMIT if clips and problem.mixed else 0,
                size=len(problem.weights),
                weights=problem.weights.data_ptr(),
                working=problem.working.data_ptr(),
                gradient=problem.gradient.data_ptr(),
                states=tuple(state.data_ptr() for state in problem.states),
            )

            def run() -> None:
                if error := self._library.bridge_step(ctypes.byref(call)):
                    raise RuntimeError(error.decode())

            return run

        return Sequence("shardstep", "step", bind)
