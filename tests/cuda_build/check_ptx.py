"""Checks the PTX of all_kernels.cu: every kernel is there, moves 16 bytes at a time, and rounds
each floating-point operation as a CPU does."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

IN_EVERY_WIDE_PRECISION = {"adam": 2, "adamw": 2, "lion": 1, "adagrad": 1}
STATE_COUNTS = IN_EVERY_WIDE_PRECISION | {"sgd": 0, "momentum_sgd": 1, "lamb": 2}
WEIGHTS_READ = {
    "float": ["float"],
    "bf16": ["bf16"],
    "fp16": ["fp16"],
    "master_weights<bf16>": ["float"],
    "master_weights<fp16>": ["float"],
    "split_weights<short>": ["bf16", "short"],
    "split_weights<signedchar>": ["bf16"],
}
WIDE_PRECISIONS = {"float": "float", "master_weights<bf16>": "bf16", "master_weights<fp16>": "fp16"}
ELEMENT = r"float|bf16|fp16"

INSTRUCTION = re.compile(r"^\s*(?:@!?%\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)\s+([^;]*);", re.MULTILINE)
# Of global memory: a pointer that came from a table is generic, and names no state space.
WIDE = re.compile(r"(ld|st)(\.global)?(\.(nc|wb|cs))?\.(v4\.[a-z]32|v2\.[a-z]64|b128)")
DOUBLE_POWER_OF_TWO = re.compile(r"0d[0-9A-F]{3}0{13}")

Instruction = tuple[str, list[str]]  # The opcode; then the destination and the sources.


def kernels_in(ptx: str) -> dict[str, list[Instruction]]:
    """Each function's instructions, by its name in C++ without namespaces."""
    _, *parts = re.split(r"\.(?:entry|func)\s+(?:\(.*?\)\s*)?(\w+)", ptx)
    names = subprocess.run(
        ["c++filt", "--no-params"],
        input="\n".join(parts[::2]),
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()
    return {
        re.sub(r"\w+::| ", "", name.removeprefix("void ")): [
            (opcode, operands.split(", ")) for opcode, operands in INSTRUCTION.findall(body)
        ]
        for name, body in zip(names, parts[1::2], strict=True)
    }


def update_of(name: str) -> tuple[str, str, str, str] | None:
    """The rule, and the storages of the weights, the gradient and the states."""
    found = re.search(
        r"(?:update_body|measured_values)<(\w+),policy<(\w+(?:<\w+>)?),(\w+),(\w+)>", name
    )
    return (found[1], found[2], found[3], found[4]) if found else None


def arrays_of(name: str) -> tuple[list[str], list[str]] | None:
    """The element types of the arrays that a kernel reads, and of those that it writes. Arrays of
    single bytes move 8 at a time, and are left out."""
    if update := update_of(name):
        rule, weights, gradient, state = update
        states = [] if state == "moment_block" else [state] * STATE_COUNTS[rule]
        read = WEIGHTS_READ[weights]
        if "measured_values" in name:
            return [*read, *states, gradient], []
        written_only = ["half"] if weights.startswith("master_weights") else []
        return [*read, *states, gradient], [*read, *states, *written_only]
    if found := re.search(rf"norm_body<({ELEMENT}),", name):
        return [found[1]], []
    if found := re.search(rf"(?:convert|average)_elements<({ELEMENT}),({ELEMENT})>", name):
        return [found[1]], [found[2]]
    if found := re.search(r"ema_elements<(\w+(?:<\w+>)?)>", name):
        return [*WEIGHTS_READ[found[1]], "float"], ["float"]
    if found := re.search(rf"sum_row_elements<({ELEMENT})>", name):
        return [found[1]], ["float"]
    return None


def rounding_faults(code: list[Instruction]) -> Iterator[str]:
    # ptxas may fuse a multiply and an add where neither names its rounding.
    added = {x for opcode, operands in code if opcode in ("add.f64", "sub.f64") for x in operands}
    for opcode, operands in code:
        if re.fullmatch(r"(fma|mad)\..*f(32|64)", opcode):
            # A double times a power of two is exact, so there is no rounding to lose.
            if not DOUBLE_POWER_OF_TWO.fullmatch(operands[2]):
                yield f"{opcode} fuses a multiply and an add"
        elif opcode == "mul.f32" or (opcode == "mul.f64" and operands[0] in added):
            yield f"{opcode} names no rounding, so it may be fused with an add"
        elif re.search(r"\.(approx|full|ftz)\.", opcode):
            yield f"{opcode} is approximate, or flushes subnormal numbers"


def faults_of(name: str, code: list[Instruction]) -> Iterator[str]:
    yield from sorted(set(rounding_faults(code)))
    arrays = arrays_of(name)
    if arrays is None:
        if name.startswith("run_body") and "decide_body" not in name:
            yield "is unknown to check_ptx.py; add it to arrays_of"
        return
    # Beside a 16-bit array a thread takes 8 elements, which is two accesses to a float array.
    per_float = 1 if {*arrays[0], *arrays[1]} == {"float"} else 2
    for kind, types in zip(("ld", "st"), arrays, strict=True):
        needed = sum(per_float if element == "float" else 1 for element in types)
        wide = sum(1 for op, _ in code if op.startswith(kind) and WIDE.fullmatch(op))
        if wide < needed:
            yield f"has {wide} 128-bit {kind} instructions, where its arrays need {needed}"


def check(file: Path) -> bool:
    kernels = kernels_in(file.read_text())
    faults = [f"{name} {fault}" for name in kernels for fault in faults_of(name, kernels[name])]
    updates = {update_of(name) for name in kernels}
    faults += [
        f"there is no kernel for {rule} on {weights}"
        for rule in IN_EVERY_WIDE_PRECISION
        for weights, gradient in WIDE_PRECISIONS.items()
        if (rule, weights, gradient, "float") not in updates
    ]
    storages = {storage for update in updates if update for storage in update}
    faults += [
        f"there is no kernel on {storage}"
        for storage in (*WEIGHTS_READ, "moment_block")
        if storage not in storages
    ]
    for line in faults or [f"{len(kernels)} kernels, with 128-bit accesses and exact rounding"]:
        print(f"{file.name}: {line}")
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    results = [check(file) for file in parser.parse_args().files]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
