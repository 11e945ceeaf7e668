"""Checks the manual against the tree: snippets, links, and the list of public names."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SNIPPET = re.compile(r"(?:<!-- from (\S+) -->\n)?```(?:cpp|c)\n(.*?)```", re.DOTALL)
FENCED = re.compile(r"```.*?```", re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")
ATTRIBUTE = re.compile(r"(?:\[\[\w+\]\]|alignas\(\d+\)|__attribute__\(\(\w+\)\)) ")
TYPE = re.compile(r"(?:struct|class|enum class|concept|using) (\w+)")
FUNCTION_OR_CONSTANT = re.compile(r"[\s&*]([\w:]+)(?:\(| =|\{)")


def squeezed(code: str) -> str:
    return re.sub(r"\s+|//\s*NOLINT.*", "", code)


def snippet_faults(text: str) -> Iterator[str]:
    """Each paragraph of a snippet must stand in the source that it names, which the tests run."""
    for source, code in SNIPPET.findall(text):
        if not (ROOT / source).is_file():
            yield f"the snippet that starts {code.splitlines()[0]!r} names no source file"
            continue
        compiled = squeezed((ROOT / source).read_text())
        for paragraph in code.split("\n\n"):
            if squeezed(paragraph) not in compiled:
                yield f"{source} lacks the paragraph that starts {paragraph.splitlines()[0]!r}"


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def link_faults(page: Path, text: str) -> Iterator[str]:
    for path, anchor in LINK.findall(FENCED.sub("", text)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield f"the link to {path}#{anchor} leads nowhere"


def public_names(header: Path) -> Iterator[str]:
    """What is declared outside `detail`. In formatted code, that starts in the first column."""
    spaces: list[str] = []
    for line in header.read_text().splitlines():
        if opened := re.match(r"(?:inline )?namespace ([\w:]+) \{", line):
            spaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            spaces.pop()
        elif spaces and "detail" not in "".join(spaces) and re.match(r"[a-zA-Z\[]", line):
            found = TYPE.match(ATTRIBUTE.sub("", line)) or FUNCTION_OR_CONSTANT.search(line)
            if (
                found
                and "::" not in found[1]
                and not line.startswith(("template", "static_assert"))
            ):
                yield found[1]


def api_faults(text: str) -> Iterator[str]:
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", text))))
    for header in sorted((ROOT / "include").rglob("*.*")):
        for name in set(public_names(header)) - listed:
            yield f"{name} in {header.name} is public; list it here, or move it to detail"


def main() -> None:
    faults = []
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text()
        found = [*snippet_faults(text), *link_faults(page, text)]
        found += api_faults(text) if page.name == "api.md" else []
        faults += [f"{page.relative_to(ROOT)}: {fault}" for fault in found]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
