"""Fetches a GPT-2 for train_gpt's --model, and tokenises a text for its --data.

It needs `pip install huggingface_hub tokenizers`. docs/train_gpt.md describes the token file.
"""

import argparse
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

try:
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer
except ImportError as missing:
    sys.exit(f"fetch_gpt2: {missing}; run `pip install huggingface_hub tokenizers`")

MAGIC = b"\x89TOKENS1"
# A repository holds its weights in several formats, and train_gpt reads one.
WANTED = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]


def fetch(name: str, folder: Path) -> None:
    try:
        snapshot_download(name, local_dir=folder, allow_patterns=WANTED)
    except Exception as fault:  # The client's errors have no common base.
        sys.exit(f"fetch_gpt2: cannot fetch '{name}': {fault}\nCheck the name and the network.")
    if not any(folder.glob("model*.safetensors")):
        sys.exit(f"fetch_gpt2: '{name}' has no safetensors weights; try distilbert/distilgpt2")


def read_text(file: Path) -> str:
    try:
        return file.read_bytes().decode()
    except OSError as fault:
        sys.exit(f"fetch_gpt2: cannot read '{file}': {fault.strerror}; give --text a text file")
    except UnicodeDecodeError as fault:
        sys.exit(f"fetch_gpt2: '{file}' is not UTF-8 at byte {fault.start}; convert it with iconv")


def tokenise(text: str, folder: Path) -> list[int]:
    file = folder / "tokenizer.json"
    if not file.is_file():
        sys.exit(f"fetch_gpt2: there is no '{file}'; add --name distilbert/distilgpt2 to fetch one")
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def write_tokens(ids: Sequence[int], file: Path) -> None:
    try:
        file.write_bytes(MAGIC + struct.pack(f"<Q{len(ids)}I", len(ids), *ids))
    except OSError as fault:
        sys.exit(f"fetch_gpt2: cannot write '{file}': {fault.strerror}; give --tokens another path")


def holds_other_data(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(MAGIC)) not in (MAGIC, b"")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model is, or is to go")
    parser.add_argument("--name", help="fetch distilbert/distilgpt2, openai-community/gpt2, ...")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to tokenise")
    parser.add_argument("--tokens", type=Path, help="the file to write [the text's, as .tokens]")
    arguments = parser.parse_args()
    if not arguments.text:
        if arguments.tokens or not arguments.name:
            parser.error("give --text to tokenise, --name to fetch, or both")
        fetch(arguments.name, arguments.folder)
        return

    text = read_text(arguments.text)
    tokens = arguments.tokens or arguments.text.with_suffix(".tokens")
    if holds_other_data(tokens):
        sys.exit(f"fetch_gpt2: '{tokens}' exists and is no token file; give --tokens another name")
    if arguments.name:
        fetch(arguments.name, arguments.folder)
    ids = tokenise(text, arguments.folder)
    write_tokens(ids, tokens)
    print(f"{len(ids)} tokens; train with --model {arguments.folder} --data {tokens}")


if __name__ == "__main__":
    main()
