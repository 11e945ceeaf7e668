"""Fetches a model for finetune, tokenises a data set for it, and prints the model's folder.

Each line of the data is a conversation, {"messages": [{"role": ..., "content": ...}, ...]}, or a
preference, {"prompt": ..., "chosen": ..., "rejected": ...}, whose parts are texts or messages.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

Messages = list[dict[str, Any]]
Sequence = dict[str, list[int]]

NO_LABEL = -100
# A repository may hold its weights in several formats, and finetune reads one.
WANTED = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]


class Chat:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        if not self.tokenizer.chat_template:
            raise ValueError("it has no chat template; add a chat_template.jinja to its folder")

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def last_turn(self, messages: Messages) -> Sequence:
        """Labels the last message. The prompt has the tokens that it will have in a chat."""
        if len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise ValueError("an answer must be the assistant's, and must follow a prompt")
        render = self.tokenizer.apply_chat_template
        before = render(messages[:-1], tokenize=False, add_generation_prompt=True)
        after = render(messages, tokenize=False)
        if not after.startswith(before):
            raise ValueError("the chat template changes the prompt once it is answered")
        prompt, answer = self.encode(before), self.encode(after.removeprefix(before))
        return {"input_ids": prompt + answer, "labels": [NO_LABEL] * len(prompt) + answer}

    def all_turns(self, messages: Messages) -> list[Sequence]:
        """Labels each answer. That takes several sequences if the template rewrites earlier ones.

        Qwen3's does so: it drops an answer's reasoning once the next question has come.
        """
        sequences: list[Sequence] = []
        for end, message in enumerate(messages, 1):
            if message["role"] == "assistant":
                turn = self.last_turn(messages[:end])
                known = sequences[-1]["input_ids"] if sequences else []
                if known and turn["input_ids"][: len(known)] == known:
                    turn["labels"][: len(known)] = sequences.pop()["labels"]
                sequences.append(turn)
        if not sequences:
            raise ValueError("no message has the role 'assistant', so there is nothing to learn")
        return sequences

    def examples(self, record: object) -> list[dict[str, Any]]:
        if not isinstance(record, dict):
            raise ValueError("a line must be a JSON object")
        if "chosen" not in record:
            return self.all_turns(as_messages(record["messages"], "user"))
        pair = {}
        for side in ("chosen", "rejected"):
            messages = as_messages(record[side], "assistant")
            if messages[0]["role"] == "assistant":  # Otherwise it is a whole conversation already.
                messages = as_messages(record["prompt"], "user") + messages
            pair[side] = self.last_turn(messages)
        return [pair]


def as_messages(part: object, role: str) -> Messages:
    if isinstance(part, str):
        return [{"role": role, "content": part}]
    if not isinstance(part, list) or not part:
        raise ValueError(f"expected a text or a list of messages, not {json.dumps(part)}")
    if not all(isinstance(each, dict) and isinstance(each["content"], str) for each in part):
        raise ValueError("a message must be an object whose content is a text")
    return part


def length_of(example: dict[str, Any]) -> int:
    sequences = example.values() if "chosen" in example else [example]
    return max(len(sequence["input_ids"]) for sequence in sequences)


def read_examples(data: Path, chat: Chat) -> list[dict[str, Any]]:
    examples = []
    for number, line in enumerate(data.read_bytes().splitlines(), 1):
        try:
            examples += chat.examples(json.loads(line)) if line.strip() else []
        except Exception as fault:  # A chat template may raise anything.
            cause = f"the key {fault} is missing" if isinstance(fault, KeyError) else fault
            sys.exit(f"prepare.py: {data}:{number}: {cause}; --help describes the format")
    return examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a model's name at Hugging Face")
    parser.add_argument("data", type=Path, help="the JSON Lines to read")
    parser.add_argument("tokens", type=Path, help="the file to write, for finetune's --data")
    parser.add_argument("--max-tokens", type=int, default=1024, help="leave out longer examples")
    arguments = parser.parse_args()
    if not arguments.data.is_file():
        parser.error(f"there is no file '{arguments.data}'")
    if arguments.tokens.exists() and arguments.tokens.samefile(arguments.data):
        parser.error("the tokens would overwrite the data; give them another name")

    try:
        folder = Path(arguments.model)
        if not folder.is_dir():
            folder = Path(snapshot_download(arguments.model, allow_patterns=WANTED))
        chat = Chat(folder)
    except Exception as fault:  # The errors of the hub's client have no common base.
        sys.exit(f"prepare.py: cannot use the model '{arguments.model}': {fault}")

    examples = read_examples(arguments.data, chat)
    # Cutting an example short would teach the model an answer that never ends.
    kept = [example for example in examples if length_of(example) <= arguments.max_tokens]
    counts = (
        f"{len(kept)} of {len(examples)} examples are within --max-tokens {arguments.max_tokens}"
    )
    if not kept:
        sys.exit(f"prepare.py: {counts}; give it more data, or a higher limit")
    random.Random(0).shuffle(kept)
    try:
        arguments.tokens.write_text("".join(json.dumps(example) + "\n" for example in kept))
    except OSError as fault:
        sys.exit(f"prepare.py: cannot write '{arguments.tokens}': {fault.strerror}")
    print(counts, file=sys.stderr)
    print(folder)


if __name__ == "__main__":
    main()
