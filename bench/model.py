"""Checks an ISA's inner loops, and prints llvm-mca's cycles per parameter for them."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

STATE_COUNTS = {"adamw": 2, "adam": 2, "lion": 1, "adagrad": 1}
POLICIES = {
    "fp32": "policy<float, float, float>",
    "bf16": "policy<master_weights<bf16>, bf16, float>",
    "fp16": "policy<master_weights<fp16>, fp16, float>",
}
ITERATIONS = 200


@dataclass(frozen=True)
class Isa:
    name: str
    triple: str
    cores: tuple[str, ...]
    width: int
    # Matches a store of whole vectors of floats, other than a spill. Its group is set for a pair.
    store: str
    # What a loop must not hold, because it is slow or would change the bits.
    forbidden: dict[str, str]


NEON = Isa(
    "neon",
    "aarch64",
    ("neoverse-n1", "neoverse-v2"),
    4,
    r"(?:str|stur|(stp)) q\d+,(?!.*\[sp)",
    {
        "a call": r"blr?\b",
        "a fused multiply-add": r"f(ml[as]|n?m(add|sub))\b",
        "an estimate": r"fr(ecp|sqrt)[es]\b",
        "scalar arithmetic": r"f(add|sub|mul|div|sqrt) s\d",
    },
)
AVX512 = Isa(
    "avx512",
    "x86_64",
    ("znver4", "sapphirerapids"),
    16,
    r"vmovups %zmm\d+, ()(?!.*%r[sb]p)[-\d]*\(",
    {
        "a call": r"call\b",
        "a fused multiply-add": r"vfn?m(add|sub)",
        "an estimate": r"vr(cp|sqrt)",
        "scalar arithmetic": r"v(add|sub|mul|div|sqrt)ss\b",
    },
)


def output_of(command: list[str], text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def kernel_assembly(isa: Isa, build: Path) -> str:
    """The ISA's kernels, compiled with the build's own command."""
    entries = json.loads((build / "compile_commands.json").read_text())
    source = f"/shardstep_step_kernels/{isa.name}.cpp"
    entry = next(e for e in entries if e["file"].endswith(source))
    command = shlex.split(entry["command"])
    command[command.index("-o") + 1] = "-"
    return output_of([*command, "-S"])


def functions(assembly: str) -> dict[str, list[str]]:
    """The labels and instructions of each function, by its name without namespaces."""
    found = re.findall(r"^(_Z\w+):\n(.*?)\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL)
    names = output_of(["c++filt"], "\n".join(name for name, _ in found))
    return {
        re.sub(r"\w+::", "", name): [
            " ".join(line.split())
            for line in body.splitlines()
            if re.match(r"\.L\d+:|\t[a-z]", line)
        ]
        for name, (_, body) in zip(names.splitlines(), found, strict=True)
    }


def vectors_stored(isa: Isa, loop: list[str]) -> int:
    stores = (re.match(isa.store, line) for line in loop)
    return sum(2 if store[1] else 1 for store in stores if store)


def inner_loop(isa: Isa, lines: list[str]) -> list[str]:
    """Of the loops that are one straight run of instructions, the one that stores the most."""
    loops = []
    for start, label in enumerate(lines):
        for end in range(start + 1, len(lines) if label.endswith(":") else 0):
            if lines[end].endswith(":"):
                break
            if lines[end].endswith(f" {label[:-1]}"):
                loops.append(lines[start : end + 1])
    return max(loops, key=lambda loop: vectors_stored(isa, loop), default=[])


def cycles(isa: Isa, loop: list[str], core: str) -> float:
    command = [
        "llvm-mca-19",
        f"-mtriple={isa.triple}",
        f"-mcpu={core}",
        f"-iterations={ITERATIONS}",
    ]
    report = json.loads(output_of([*command, "-json"], "\n".join(loop)))
    return float(report["CodeRegions"][0]["SummaryView"]["TotalCycles"]) / ITERATIONS


def main(isa: Isa, build: Path) -> None:
    kernels = functions(kernel_assembly(isa, build))
    titles = " | ".join(f"Cycles, {core}" for core in isa.cores)
    print(f"| {isa.name}, modelled, per parameter | Instructions | {titles} |")
    print("| --- " * (2 + len(isa.cores)) + "|")
    for rule, states in STATE_COUNTS.items():
        for precision, policy in POLICIES.items():
            wanted = f"update_kernel<{isa.name}, {rule}, {policy}"
            loop = inner_loop(isa, next(body for name, body in kernels.items() if wanted in name))
            (build / f"{rule}_{precision}.s").write_text("\n".join(loop) + "\n")
            parameters = isa.width * vectors_stored(isa, loop) // (1 + states)
            if parameters == 0:
                raise SystemExit(f"error: {rule} in {precision} has no straight vector loop")
            for fault, pattern in isa.forbidden.items():
                for line in filter(re.compile(pattern).match, loop):
                    raise SystemExit(
                        f"error: the loop of {rule} in {precision} has {fault}: {line}"
                    )
            figures = [len(loop) - 1, *(cycles(isa, loop, core) for core in isa.cores)]
            print(
                f"| {rule}/{precision} | {' | '.join(f'{f / parameters:.2f}' for f in figures)} |"
            )
    print(f"\nNo loop has {' or '.join(isa.forbidden)}. They are in {build}/*.s", file=sys.stderr)


if __name__ == "__main__":
    main({isa.name: isa for isa in (NEON, AVX512)}[sys.argv[1]], Path(sys.argv[2]))
