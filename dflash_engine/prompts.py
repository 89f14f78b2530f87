"""Prompts: a few of our own, those in a file, and their token ids."""

import json
from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from dflash_engine.errors import UsageError, first_line
from dflash_engine.settings import MOST_LENGTH

type Messages = list[dict[str, Any]]

STEPWISE = "{}\nPlease reason step by step, and put your final answer within \\boxed{{}}."
SAMPLE_PROMPTS = [
    STEPWISE.format("A baker makes 48 rolls, sells 29 and then bakes 15 more. How many rolls does she have?"),
    "Write a Python function that returns the second largest number in a list.",
    "Explain to a child why the sky is blue.",
    STEPWISE.format("A train covers 60 km an hour for 3 hours and 40 km an hour for 2 more. How far does it go?"),
    "Write a Python function that counts how often each word occurs in a string.",
    "Draft a short email that asks a colleague to move a meeting to Thursday.",
    STEPWISE.format("Pens cost $3 and notebooks cost $5. What do 4 pens and 6 notebooks cost together?"),
    "Give three tips for keeping house plants alive.",
]
_CHARACTERS_A_TOKEN = 32
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _check_unicode(name: str, text: str) -> None:
    """JSON can hold half of a character, and a tokenizer cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{name} is not valid Unicode: it holds {text[error.start]!a}") from error


def conversation_of(record: Any, keep_answers: bool = False) -> Messages:
    """The messages up to the last one that an assistant would answer, or with `keep_answers` all."""
    if isinstance(record, dict):
        keys = ("messages", "conversations", "prompt", "question", "problem", "turns")
        if (key := next((key for key in keys if record.get(key)), None)) is None:
            raise UsageError(f"it has no text under any of the keys {', '.join(keys)}")
        record = record[key]
    if isinstance(record, list) and record and isinstance(record[0], str):
        record = record[0]  # Later turns follow answers that the file does not hold.
    if isinstance(record, str) and record.strip():
        return [{"role": "user", "content": record}]
    if not isinstance(record, list) or not all(isinstance(item, dict) for item in record):
        raise UsageError("it is neither a text nor a list of messages")
    messages = [
        {"role": _SHAREGPT_ROLES.get(str(item["from"]), item["from"]), "content": item.get("value")}
        if "from" in item
        else item
        for item in record
    ]
    messages = [item | {"role": str(item.get("role") or "").strip().lower()} for item in messages]
    while not keep_answers and messages and messages[-1].get("role") == "assistant":
        messages.pop()
    if not messages or not all(item.get("role") and "content" in item for item in messages):
        raise UsageError("it needs a message to answer, and each message needs a role and content")
    return messages


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or "from" in item)


def _records(path: Path, text: str) -> list[tuple[str, Any]]:
    """Each record, with its place in the file."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if path.suffix.lower() == ".txt" or not (
        path.suffix.lower().startswith(".json") or text.lstrip()[:1] in ("{", "[")
    ):
        return [(f"line {number}", line.strip()) for number, line in lines]
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UsageError(f"{path}, line {error.lineno}: {error.msg}") from error
    else:
        # One line of JSON Lines may itself be a list of messages.
        one = path.suffix.lower() == ".jsonl" and whole and isinstance(whole, list) and _is_message(whole[0])
        many = isinstance(whole, list) and not one
        return [(f"item {number}", item) for number, item in enumerate(whole if many else [whole], 1)]
    records = []
    for number, line in lines:
        try:
            records.append((f"line {number}", json.loads(line)))
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {number}: {error.msg}") from error
    return records


def read_prompts(path: str | Path, keep_answers: bool = False) -> list[Messages]:
    """A conversation for each record of a UTF-8 file: JSON Lines, a JSON array, or plain text with a prompt a line."""
    path, conversations = Path(path), []
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path} as UTF-8 text: {error}") from error
    for place, record in _records(path, text) if text.strip() else ():
        try:
            conversations.append(conversation_of(record, keep_answers))
            _check_unicode("it", "".join(str(message["content"]) for message in conversations[-1]))
        except UsageError as error:
            raise UsageError(f"{path}, {place}: {error}") from error
    if not conversations:
        raise UsageError(f"{path} holds no prompts")
    return conversations


def check_text(name: str, text: str, max_tokens: int) -> None:
    """Refuses a text that is far too long without tokenising it, which takes many times its size in memory."""
    if len(text) > _CHARACTERS_A_TOKEN * max_tokens:
        raise UsageError(f"{name} has {len(text)} characters, and the limit is {max_tokens} tokens with the answer")
    _check_unicode(name, text)


def encode_chats(
    tokenizer: Any, conversations: Sequence[Any], keywords: Mapping[str, Any] | None, max_tokens: int = MOST_LENGTH
) -> list[list[int]]:
    if tokenizer is None or not tokenizer.chat_template:
        raise UsageError("this target has no chat template: use generate")
    options = {"add_generation_prompt": True, **(keywords or {}), "tokenize": False}
    texts = []
    for index, messages in enumerate(conversations):
        if not isinstance(messages, Sequence) or not all(
            isinstance(item, Mapping) and "role" in item for item in messages
        ):
            raise UsageError(f"conversation {index} must be a list of messages, each with a role and content")
        try:
            texts.append(tokenizer.apply_chat_template(list(messages), **options))
        except Exception as error:  # A template raises what it likes.
            raise UsageError(f"the chat template refused conversation {index}: {first_line(error)}") from error
        check_text(f"conversation {index}", texts[-1], max_tokens)
    batches = (tokenizer(list(some), add_special_tokens=False, verbose=False) for some in batched(texts, 256))
    return [ids for batch in batches for ids in batch["input_ids"]]
