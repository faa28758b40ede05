"""Reads conversations: TRL's and OpenAI's messages, ShareGPT's turns, prompt and completion, or Alpaca's columns."""

import ast
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tattention_runtime.data.files import refuse_if
from tattention_runtime.data.tables.table import Table, fold_name, list_names, shown
from tattention_runtime.errors import InputError

from .column import TEXT_COLUMNS, is_prose

logger = logging.getLogger(__name__)

PAIR = ("prompt", "completion")
_OTHER_PAIRS = (("instruction", "output"), ("instruction", "response"), ("prompt", "output"), ("prompt", "response"))
_CONTEXT_COLUMNS = ("input", "context")  # these follow an instruction
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
ROLES = ("system", "developer", "user", "assistant")
_LIST_AS_TEXT = re.compile(
    r"""\s*\[\s*\{((?=.*["']role["']\s*:)(?=.*["']content["']\s*:)|.*["']from["']\s*:\s*["'](human|gpt|user)["'])""",
    re.DOTALL,
)

Message = dict[str, Any]  # "role" and "content"; and "weight": 0 on words of the assistant that are not to be learned


def conversation_columns(table: Table, column: str | None, strict: bool = True) -> list[str]:
    """Returns the column of messages, or those of the prompt and the reply. A table of plain text has none."""
    if column and not table.matches(column) and column.count(",") == 1:
        return list(map(table.find_column, column.split(",")))
    others = () if any(map(table.matches, TEXT_COLUMNS)) else ("conversations", "conversation")
    named = [name for wanted in ([column] if column else ["messages", *others]) for name in table.matches(wanted)]
    found = [name for name in named if any(map(_is_list_of_records, table.sample[name]))][:1]
    if column is not None:
        return found
    if not found and all(map(table.matches, PAIR)):
        found = list(map(table.find_column, PAIR))
    # With only one column of prose, or one named as text, that is the corpus.
    if not found and others and sum(is_prose(cells) for cells in table.sample.values()) > 1:
        found = next((list(map(table.find_column, pair)) for pair in _OTHER_PAIRS if all(map(table.matches, pair))), [])
    if found and table.matches("text"):
        choices = f"--column {','.join(found)} learns the replies, and --column text all of that text"
        refuse_if(strict, f"{table.name}: holds both conversations and a column of text; {choices}")
        return []
    if not found and any("assistant" in table.sample[name] for name in table.matches("role")):
        choices = "gather each conversation in a column `messages`, or name a --column to learn every speaker's words"
        refuse_if(strict, f"{table.name}: has a row for each message; {choices}")
    if len(found) == 2 and any(any(table.sample[name]) for name in table.matches("history")):
        choices = f"gather each conversation in a column `messages`, or pass --column {','.join(found)} to do without"
        refuse_if(strict, f"{table.name}: its column `history` cannot be read; {choices}")
    return found


def read_conversations(table: Table, columns: list[str]) -> Iterator[list[Message]]:
    system = table.matches("system")[:1]
    has_context = len(columns) == 2 and fold_name(columns[1]) != PAIR[1]
    context = [name for wanted in _CONTEXT_COLUMNS for name in table.matches(wanted) if has_context]
    read, silent, num_rows = [*columns, *context, *system], [], 0
    others = {name: cells for name, cells in table.sample.items() if name not in read and len(columns) == 2}
    if unread := [name for name, cells in others.items() if is_prose(cells)]:
        logger.warning("%s: the model will not see %s, which is no part of the prompt", table.name, list_names(unread))
    for place, cells in table.rows(read, may_lack=True):
        num_rows += 1
        opening = table.text(place, system[0], cells[-1]) if system else ""
        if context:
            texts = [table.text(place, name, cells[read.index(name)]) for name in (columns[0], *context)]
            cells[0] = "\n\n".join(filter(str.strip, texts))
        messages: list[Message] = []
        for column, cell, role in zip(columns, map(_parsed, cells), ("user", "assistant"), strict=False):
            if isinstance(cell, str) and len(columns) == 2 and not _is_list_of_records(cell):
                cell = [{"role": role, "content": cell}]
            if not isinstance(cell, list) or not cell:
                wanted = "text or a list of messages" if len(columns) == 2 else "a list of messages"
                raise InputError(f"{table.name}, {place}: column {column!r} holds {shown(cell)}, not {wanted}")
            messages = [message | {"weight": 0} if is_learned(message) else message for message in messages]
            messages += [_message(table, place, column, entry) for entry in cell]
        if not any(is_learned(message) and message["content"].strip() for message in messages):
            silent.append(place)
            continue
        has_opening = opening.strip() and messages[0]["role"] != "system"
        yield [{"role": "system", "content": opening}, *messages] if has_opening else messages
    if silent and len(silent) == num_rows:
        raise InputError(f"{table.name}, {silent[0]}: the assistant says nothing, so nothing can be learned or scored")
    if silent:
        logger.warning(
            "%s: skipped %d row(s) in which the assistant says nothing, first %s", table.name, len(silent), silent[0]
        )


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _is_list_of_records(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_LIST_AS_TEXT.match(cell))
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def _parsed(cell: Any) -> Any:
    """Parses a CSV cell's list of messages: JSON, or as pandas writes it, a Python list or an array without commas."""
    if isinstance(cell, str) and _is_list_of_records(cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(re.sub(r"\}\r?\n \{", "}, {", cell.strip()))
    return cell


def _message(table: Table, place: str, column: str, entry: Any) -> Message:
    where = f"{table.name}, {place}"
    if isinstance(entry, dict) and "role" not in entry and isinstance(speaker := entry.get("from"), str):
        entry = entry | {"role": _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker), "content": entry.get("value")}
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
