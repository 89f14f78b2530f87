"""Reads files of prompts."""

import json
from pathlib import Path
from typing import Any

from dflash_engine.errors import UsageError

type Messages = list[dict[str, Any]]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def conversation_of(record: Any) -> Messages:
    """The messages up to the last one that an assistant would answer."""
    if isinstance(record, dict):
        keys = ("messages", "conversations", "prompt", "question", "problem", "turns")
        if (key := next((key for key in keys if record.get(key)), None)) is None:
            raise UsageError(f"it has none of the keys {', '.join(keys)}")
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
    while messages and messages[-1].get("role") == "assistant":
        messages.pop()
    if not messages or not all("role" in item and "content" in item for item in messages):
        raise UsageError("it needs a message to answer, and each message needs a role and content")
    return messages


def _records(path: Path, text: str) -> list[tuple[str, Any]]:
    """Each record, with its place in the file."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if path.suffix.lower() == ".txt" or not (
        path.suffix.lower().startswith(".json") or text.lstrip()[:1] in ("{", "[")
    ):
        return [(f"line {number}", line) for number, line in lines]
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UsageError(f"{path}, line {error.lineno}: {error.msg}") from error
    else:
        many = isinstance(whole, list) and path.suffix.lower() != ".jsonl"
        return [(f"item {number}", item) for number, item in enumerate(whole if many else [whole], 1)]
    records = []
    for number, line in lines:
        try:
            records.append((f"line {number}", json.loads(line)))
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {number}: {error.msg}") from error
    return records


def read_prompts(path: str | Path) -> list[Messages]:
    """A conversation for each record of a UTF-8 file: JSON Lines, a JSON array, or plain text with a prompt a line."""
    path, conversations = Path(path), []
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path} as UTF-8 text: {error}") from error
    for place, record in _records(path, text) if text.strip() else ():
        try:
            conversations.append(conversation_of(record))
        except UsageError as error:
            raise UsageError(f"{path}, {place}: {error}") from error
    if not conversations:
        raise UsageError(f"{path} holds no prompts")
    return conversations
