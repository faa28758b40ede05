"""Reads conversations in the forms of TRL's and OpenAI's fine-tuning files: messages, or prompt and completion."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...errors import InputError
from ..tables.table import Table, list_names, matching_names, shown

PAIR = ("prompt", "completion")
ROLES = ("system", "developer", "user", "assistant")

Message = dict[str, Any]  # "role" and "content"; and "weight": 0 on words of the assistant that are not to be learned


def conversation_columns(table: Table, column: str | None) -> list[str]:
    """Empty for a table of plain text. As everywhere, a column named "text" comes first."""
    if column is None and matching_names("text", table.columns):
        return []
    if column is None and set(table.columns) == {"role", "content"} and "assistant" in table.sample["role"]:
        return ["role", "content"]
    for name in matching_names(column or "messages", table.columns):
        if any(
            isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in map(_parsed, table.sample[name])
        ):
            return [name]
    has_pair = column is None and all(matching_names(name, table.columns) for name in PAIR)
    return list(map(table.find_column, PAIR)) if has_pair else []


def read_conversations(table: Table, columns: list[str]) -> Iterator[list[Message]]:
    if columns == ["role", "content"]:  # a single conversation, with a row for each message
        yield [_message(table, place, "content", record) for place, record in table.records(columns)]
        return
    for place, cells in table.rows(columns):
        messages: list[Message] = []
        for column, cell, role in zip(columns, map(_parsed, cells), ("user", "assistant"), strict=False):
            if isinstance(cell, str) and len(columns) == 2:
                cell = [{"role": role, "content": cell}]
            if not isinstance(cell, list) or not cell:
                wanted = "text or a list of messages" if len(columns) == 2 else "a list of messages"
                raise InputError(f"{table.name}, {place}: column {column!r} holds {shown(cell)}, not {wanted}")
            messages = [message | {"weight": 0} if is_learned(message) else message for message in messages]
            messages += [_message(table, place, column, entry) for entry in cell]
        if not any(is_learned(message) and message["content"].strip() for message in messages):
            raise InputError(f"{table.name}, {place}: the assistant says nothing, so nothing can be learned or scored")
        yield messages


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _parsed(cell: Any) -> Any:
    """A CSV file can hold a list of messages only as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and '"role"' in cell:
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _message(table: Table, place: str, column: str, entry: Any) -> Message:
    where = f"{table.name}, {place}"
    if not isinstance(entry, dict) or not isinstance(entry.get("role"), str):
        raise InputError(f'{where}: expected a message like {{"role": ..., "content": ...}}, not {shown(entry)}')
    role, content, weight = entry["role"].strip().lower(), entry.get("content"), entry.get("weight")
    if role in ("tool", "function") or entry.get("tool_calls") or entry.get("function_call"):
        raise InputError(f"{where}: calls of tools cannot be learned here; TRL's SFTTrainer takes them")
    if role not in ROLES:
        raise InputError(f"{where}: unknown role {shown(entry['role'])}; the roles are {list_names(ROLES)}")
    if weight not in (None, 0, 1):
        raise InputError(f"{where}: a message's weight must be 0 or 1, not {shown(weight)}")
    if content is None:
        raise InputError(f"{where}: a message of the {role} has no content")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part for part in parts]
    message = {"role": role, "content": "".join(table.text(place, column, text) for text in texts)}
    return message | {"weight": 0} if weight == 0 else message
