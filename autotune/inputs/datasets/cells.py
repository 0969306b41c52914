"""Read one cell of a dataset as text, as chat messages or as token ids."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from autotune.schema.errors import BadInput

Message = dict[str, Any]
Content = str | list[Message]

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*(\{|"\{)""")


def is_empty(cell: Any) -> bool:
    """Return whether a cell holds nothing."""
    return cell is None or cell == [] or (isinstance(cell, str) and cell.strip() in ("", "[]"))


def unpacked(cell: Any) -> Any:
    """Return the list or mapping that a cell holds as a string. Any other cell stays as it is."""
    if isinstance(cell, str):
        # pandas writes a list into a CSV in Python's spelling.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(cell.strip())
                if isinstance(value, list | dict):
                    return value
    return cell


def content_of(column: str, cell: Any) -> Content:
    """Return the messages in a cell if it has any, and otherwise its text."""
    if isinstance(cell, list | dict):
        return messages_of(column, cell)
    text = "" if cell is None else str(cell)
    if STARTS_AS_MESSAGES.match(text):
        with suppress(BadInput):  # A completion may well be JSON of another kind.
            return messages_of(column, text)
    return text


def messages_of(column: str, cell: Any) -> list[Message]:
    """Return the messages in a cell, each with a `role` and with text as its `content`."""
    turns = unpacked(cell)
    if not isinstance(turns, list):
        turns = [turns]
    return [_message(column, unpacked(turn)) for turn in turns]


def token_count(column: str, cell: Any) -> int:
    """Return the number of token ids in a cell."""
    ids = unpacked(cell)
    if not (isinstance(ids, list) and all(isinstance(token, int) for token in ids)):
        raise BadInput(f"`{column}` is not a list of token ids")
    return len(ids)


def tools_of(cell: Any) -> list[Any] | None:
    """Return the tools that a chat may call, or None if it has none."""
    if is_empty(cell):
        return None
    tools = unpacked(cell)
    if not isinstance(tools, list):
        raise BadInput("`tools` is not a list of JSON schemas")
    return [unpacked(tool) for tool in tools]


def _message(column: str, turn: Any) -> Message:
    if not isinstance(turn, dict) or not (turn.get("role") or turn.get("from")):
        raise BadInput(f"`{column}` is not a list of messages, each with a `role` and a `content`")
    # Parquet gives each message the keys of all the others, as nulls.
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" not in message:
        speaker = str(message.pop("from"))
        message["role"] = SHAREGPT_ROLES.get(speaker, speaker)
    if turn.keys().isdisjoint({"content", "value", "tool_calls", "function_call"}):
        raise BadInput(f"a message in `{column}` has no `content`, but only {', '.join(turn)}")
    content = message.pop("value", message.get("content", ""))
    if isinstance(content, list):
        content = "".join(map(_text_of_part, content))
    message["content"] = content if isinstance(content, str) else json.dumps(content)
    return message


def _text_of_part(part: Any) -> str:
    """Return the text in one part of a message. An image has none."""
    return str(part.get("text") or "") if isinstance(part, dict) else str(part)
