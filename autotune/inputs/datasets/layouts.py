"""Tell from a dataset's columns what its examples are, and which sequences a task makes of each.

The sequences are those that TRL's trainers make of the same columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.inputs.datasets.cells import (
    Message,
    content_of,
    is_empty,
    messages_of,
    token_count,
    tools_of,
    unpacked,
)
from autotune.schema.errors import BadInput
from autotune.schema.tasks import TaskName

Row = dict[str, Any]


@dataclass(frozen=True)
class Text:
    """This is a sequence of plain text."""

    text: str
    ends_with_eos: bool = True


@dataclass(frozen=True)
class Chat:
    """This is a sequence that the chat template writes, with these options."""

    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Instruction:
    """This is an instruction with its answer, whose wording is left to the training tool."""

    messages: list[Message]


Untokenised = Text | Chat | Instruction
Tokenisable = Untokenised | int
"""One sequence. An integer is the length of one that is already tokenised."""


@dataclass(frozen=True)
class Layout:
    """A layout is a set of columns, and the way from a row of them to its sequences."""

    columns: tuple[str, ...]
    read: Callable[..., list[Tokenisable]]
    """It takes the row, and then the names of the columns."""
    optional: tuple[str, ...] = ()
    """The other columns that are read if they are there."""

    def is_in(self, row: Row) -> bool:
        """Return whether the row has anything in these columns."""
        return not all(is_empty(row.get(column)) for column in self.columns)

    def sequences(self, row: Row) -> list[Tokenisable]:
        """Return the row's sequences."""
        for column in self.columns:
            if column not in row:
                raise BadInput(f"it has no `{column}`")
        return self.read(row, *self.columns)


def _token_ids(row: Row, *columns: str) -> list[Tokenisable]:
    return [token_count(column, row[column]) for column in columns]


def _chat(row: Row, column: str) -> list[Tokenisable]:
    return [_as_chat(row, messages_of(column, row[column]))]


def _joined(row: Row, *columns: str) -> list[Tokenisable]:
    """Return the one sequence of these columns, end to end."""
    parts = [content_of(name, row[name]) for name in columns if not is_empty(row.get(name))]
    if all(isinstance(part, str) for part in parts):
        return [Text("".join(map(str, parts)))]
    messages: list[Message] = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            messages.append({"role": "assistant" if index else "user", "content": part})
        else:
            messages += part
    return [_as_chat(row, messages)]


def _pair(row: Row, chosen: str, rejected: str) -> list[Tokenisable]:
    prompts = [name for name in PROMPTS_OF_A_PAIR if not is_empty(row.get(name))][:1]
    answer = content_of(chosen, row[chosen])
    # Many files give the prompt in a column too, beside chats that already start with it.
    if isinstance(answer, list) and answer and answer[0]["role"] in ("system", "user"):
        prompts = []
    return _named_pair(row, *prompts, chosen, rejected)


def _instruction(row: Row, question: str, answer: str) -> list[Tokenisable]:
    asked = [str(row[name]) for name in (question, "input", "context") if row.get(name)]
    turns = [("user", "\n\n".join(asked)), ("assistant", row[answer])]
    if row.get("system"):
        turns.insert(0, ("system", row["system"]))
    messages = [
        {"role": role, "content": "" if text is None else str(text)} for role, text in turns
    ]
    return [Instruction(messages)]


def _prompt(row: Row, column: str) -> list[Tokenisable]:
    content = content_of(column, row[column])
    if isinstance(content, str):
        return [Text(content, ends_with_eos=False)]
    return [_as_chat(row, content, add_generation_prompt=True)]


def _without_eos(row: Row, *columns: str) -> list[Tokenisable]:
    [sequence] = _joined(row, *columns)
    return [replace(sequence, ends_with_eos=False) if isinstance(sequence, Text) else sequence]


def _as_chat(row: Row, messages: list[Message], **options: Any) -> Chat:
    if isinstance(row.get("system"), str) and row["system"] and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": row["system"]}, *messages]
    own_options = unpacked(row.get("chat_template_kwargs"))
    if isinstance(own_options, dict):
        options |= {key: value for key, value in own_options.items() if value is not None}
    return Chat(messages, {"tools": tools_of(row.get("tools")), **options})


PROMPTS_OF_A_PAIR = ("prompt", "conversations", "instruction", "question")
OF_A_CHAT = ("system", "tools")
OF_AN_INSTRUCTION = ("system", "input", "context")
TOKEN_IDS = Layout(("input_ids",), _token_ids)
# A row takes the first layout in its task's list that it fills.
SFT_LAYOUTS = (
    TOKEN_IDS,
    Layout(("prompt", "completion"), _joined, ("tools",)),
    Layout(("messages",), _chat, OF_A_CHAT),
    Layout(("conversations",), _chat, OF_A_CHAT),
    Layout(("conversation",), _chat, OF_A_CHAT),
    Layout(("text",), _joined),
    Layout(("instruction", "output"), _instruction, OF_AN_INSTRUCTION),
    Layout(("instruction", "response"), _instruction, OF_AN_INSTRUCTION),
    Layout(("prompt", "response"), _instruction, OF_AN_INSTRUCTION),
    Layout(("question", "answer"), _instruction, OF_AN_INSTRUCTION),
)
PAIR_LAYOUTS = (
    Layout(("chosen_input_ids", "rejected_input_ids"), _token_ids),
    Layout(("chosen", "rejected"), _pair, (*PROMPTS_OF_A_PAIR, "tools")),
)
ENCODER_LAYOUTS = (
    TOKEN_IDS,
    *(Layout((name,), _without_eos) for name in ("text", "sentence", "messages")),
)
LAYOUTS: dict[TaskName, Sequence[Layout]] = {
    "lm": SFT_LAYOUTS,
    "dpo": PAIR_LAYOUTS,
    "reward": PAIR_LAYOUTS,
    "grpo": [Layout((name,), _prompt) for name in ("prompt", "question", "problem")],
    "mlm": ENCODER_LAYOUTS,
    "classify": ENCODER_LAYOUTS,
}


def column_name(heading: str) -> str:
    """Return a column's name as it is compared, which is without case or spaces around it."""
    return heading.strip().lower()


def layout_of(row: Row, layouts: Sequence[Layout]) -> Layout | None:
    """Return the first layout that the row fills, or else one that it fills in part, if any."""
    filled = (one for one in layouts if not any(is_empty(row.get(name)) for name in one.columns))
    return next(filled, None) or next((one for one in layouts if one.is_in(row)), None)


def find_layouts(columns: Sequence[str], task: TaskName, named: Sequence[str]) -> list[Layout]:
    """Return the layouts that a file's rows may have. `named` is `job.dataset_columns`."""
    listed = ", ".join(name[:40] for name in columns[:30])
    if named:
        for name in named:
            if column_name(name) not in columns:
                raise BadInput(f"job.dataset_columns names {name}, but its columns are: {listed}")
        return [_named_layout(tuple(map(column_name, named)), task)]
    if layouts := [layout for layout in LAYOUTS[task] if set(layout.columns) <= set(columns)]:
        return layouts
    known = ", ".join(" + ".join(layout.columns) for layout in LAYOUTS[task])
    way_out = "Name yours with job.dataset_columns="
    if {"chosen", "rejected"} <= set(columns):
        way_out = "For these pairs, add job.task=dpo or job.task=reward"
    elif "prompt" in columns and task == "lm":
        way_out += ", or add job.task=grpo for prompts alone"
    raise BadInput(f"its columns are: {listed}. job.task={task} reads one of: {known}. {way_out}")


def _named_layout(columns: tuple[str, ...], task: TaskName) -> Layout:
    for layout in LAYOUTS[task]:
        if layout.columns == columns:
            return layout
    if LAYOUTS[task] is PAIR_LAYOUTS:
        if len(columns) < 2:
            raise BadInput(
                f"job.task={task} needs job.dataset_columns to end in the chosen and the rejected "
                "answer, such as job.dataset_columns=question+good+bad"
            )
        return Layout(columns, _named_pair)
    if task == "grpo":
        if len(columns) > 1:
            raise BadInput("job.task=grpo needs job.dataset_columns to name just the prompt")
        return Layout(columns, _prompt)
    return Layout(columns, _joined if task == "lm" else _without_eos)


def _named_pair(row: Row, *columns: str) -> list[Tokenisable]:
    *prompts, chosen, rejected = columns
    return [*_joined(row, *prompts, chosen), *_joined(row, *prompts, rejected)]
