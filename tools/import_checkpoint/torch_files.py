"""Reads torch.save and safetensors files as NumPy views of their bytes, and runs nothing in them.

A pickle calls whatever its unpickler hands out for a name. This one never imports a name. It hands
out the few builders in BUILDERS, or a class that only remembers its arguments.
"""

import io
import json
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from training_state import FLOATS, Array, RefusalError

STORAGES: dict[str, np.dtype[Any]] = {
    "DoubleStorage": FLOATS["F64"],
    "FloatStorage": FLOATS["F32"],
    "HalfStorage": FLOATS["F16"],
    "BFloat16Storage": FLOATS["BF16"],
    "LongStorage": np.dtype(np.int64),
    "IntStorage": np.dtype(np.int32),
}
# Ordinary checkpoints have objects of these packages and classes beside their tensors.
PACKAGES = {"argparse", "collections", "deepspeed", "numpy", "pathlib", "torch"}
CLASSES = {"bytes", "complex", "frozenset", "range", "set", "slice", "xrange"}
SHARDED = ("torch.distributed.tensor", "torch.distributed._tensor", "torch.distributed._shard")


class StandIn:
    """Takes the place of an object whose class is never imported."""

    arguments: tuple[Any, ...] = ()

    def __new__(cls, *arguments: object, **_: object) -> "StandIn":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def ignore(self, *_: object) -> None:
        """A pickle fills an object through the methods below."""

    __call__ = __setitem__ = __setstate__ = add = append = extend = ignore


class Members(dict[Any, Any]):
    """Takes the place of an OrderedDict, to which a state_dict adds an attribute."""


def build_tensor(
    storage: tuple[str, Array],
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *_: object,
) -> Array | StandIn:
    kind, data = storage
    if (dtype := STORAGES.get(kind)) is None:
        return StandIn()
    if 0 in shape:
        return np.empty(shape, dtype)
    # NumPy refuses a view that reaches outside its buffer.
    steps = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, data, offset * dtype.itemsize, steps)


def build_number(dtype: StandIn, data: bytes) -> float | StandIn:
    """A schedule that calls NumPy leaves one of its scalars as the rate."""
    code = {"f8": "<d", "f4": "<f", "i8": "<q"}.get(dtype.arguments[0])
    return StandIn() if code is None else struct.unpack(code, data)[0]


BUILDERS: dict[str, Callable[..., object]] = {
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
    "collections.OrderedDict": Members,
    "numpy._core.multiarray.scalar": build_number,
    "numpy.core.multiarray.scalar": build_number,
    "torch.Size": tuple,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": build_tensor,
}


class RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, path: Path, records: dict[str, Array], skip_objects: bool) -> None:
        super().__init__(io.BytesIO(records["data.pkl"].tobytes()))
        self.path, self.records, self.skip_objects = path, records, skip_objects

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if builder := BUILDERS.get(f"{module}.{name}"):
            return builder
        if module.startswith(SHARDED):
            raise RefusalError(
                f"'{self.path}' has shards of FSDP or of tensor parallelism ({module}.{name}); "
                "save full state dicts instead"
            )
        is_builtin = module in ("builtins", "__builtin__") and name in CLASSES
        if not (is_builtin or module.split(".")[0] in PACKAGES or self.skip_objects):
            raise RefusalError(
                f"'{self.path}' asks to call {module}.{name}, and nothing in a pickle is ever run; "
                "pass --skip-objects to read the tensors and leave such objects out"
            )
        return type(name, (StandIn,), {})

    def persistent_load(self, identity: tuple[str, type, str, str, int]) -> tuple[str, Array]:
        _, kind, key, *_ = identity
        return kind.__name__, self.records[f"data/{key}"]


def mapped(path: Path) -> Array:
    return np.asarray(np.memmap(path, np.uint8, "r"))


def zip_records(path: Path) -> dict[str, Array]:
    """Gives each member's bytes, by its name below the archive's one folder."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    data, records = mapped(path), {}
    for member in members:
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its members are compressed")
        # A local header has 30 bytes, the last four of which measure a name and a field after it.
        lengths = struct.unpack_from("<HH", data.data, member.header_offset + 26)
        start = member.header_offset + 30 + sum(lengths)
        record = data[start : start + member.file_size]
        # torch.save writes 0 if it was told to compute no checksums.
        if member.CRC and zlib.crc32(record.data) != member.CRC:
            raise ValueError(f"{member.filename} does not match its checksum")
        records[member.filename.partition("/")[2]] = record
    if "byteorder" in records and records["byteorder"].tobytes() != b"little":
        raise ValueError("it is big-endian")
    return records


def load_torch(path: Path, skip_objects: bool) -> dict[Any, Any]:
    try:
        loaded = RestrictedUnpickler(path, zip_records(path), skip_objects).load()
    except (RefusalError, OSError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise RefusalError(
            f"'{path}' is damaged, or is not what torch.save writes since PyTorch 1.6 ({error}); "
            "copy or save it again"
        ) from error
    if not isinstance(loaded, dict):
        raise RefusalError(f"'{path}' does not hold a dict; save the state_dict(), not the object")
    return loaded


def load_safetensors(path: Path) -> dict[str, Array | StandIn]:
    """Unlike the safetensors package, this copies nothing."""
    try:
        data = mapped(path)
        start = 8 + struct.unpack_from("<Q", data.data)[0]
        if start > data.size:
            raise ValueError("its header is longer than the file")
        header = json.loads(data[8:start].tobytes())
        header.pop("__metadata__", None)
        tensors: dict[str, Array | StandIn] = {}
        for name, entry in header.items():
            values = data[start:][slice(*entry["data_offsets"])]
            dtype = FLOATS.get(entry["dtype"])
            tensors[name] = values.view(dtype).reshape(entry["shape"]) if dtype else StandIn()
    except (ValueError, KeyError, struct.error) as error:
        raise RefusalError(
            f"'{path}' is damaged, or is not a safetensors file ({error}); copy it again"
        ) from error
    return tensors
