"""Count the tokens of a dataset's examples. This runs in a process of its own."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.inputs.datasets.cells import is_empty
from autotune.inputs.datasets.layouts import (
    Chat,
    Instruction,
    Layout,
    Row,
    Tokenisable,
    Untokenised,
    column_name,
    find_layouts,
    layout_of,
)
from autotune.inputs.datasets.question import NAME_A_TOKENIZER, Question
from autotune.inputs.datasets.rows import Progress, read_sample
from autotune.inputs.datasets.tokens import Rendered, TokenCounter, estimated_tokens
from autotune.schema.dataset import ESTIMATED
from autotune.schema.errors import BadInput
from autotune.schema.units import counted

BATCH_EXAMPLES = 128
IMAGE_COLUMNS = ("image", "images", "video", "videos", "audio")

Examples = Mapping[str, list[Tokenisable]]
"""The sequences of each example, by its place in the file."""


def count_tokens(question: Question, progress: Progress) -> dict[str, Any]:
    """Return the lengths and what they rest on. The answer holds none of the file's text."""
    sample = read_sample(list(map(Path, question.files)), progress)
    if not sample.rows:
        raise BadInput("it has no examples")
    rows = {
        place: {column_name(heading): cell for heading, cell in row.items()}
        for place, row in sample.rows.items()
    }
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    layouts = find_layouts(columns, question.task, question.columns)
    examples, rows_by_layout = _examples(rows, layouts)
    sequences = [sequence for example in examples.values() for sequence in example]

    tokenizer, vocab, has_template = question.tokenizer, None, True
    untokenised = {
        place: [sequence for sequence in example if not isinstance(sequence, int)]
        for place, example in examples.items()
    }
    if not any(untokenised.values()):
        tokenizer = None
        lengths: list[Any] = list(examples.values())
    elif tokenizer is None:
        raise BadInput(f"{question.why_no_tokenizer}. {NAME_A_TOKENIZER}")
    elif tokenizer == ESTIMATED:
        lengths = [list(map(estimated_tokens, example)) for example in untokenised.values()]
    else:
        counter = TokenCounter(tokenizer, question.revision, question.trust_remote_code)
        progress("Loading the tokenizer", 0, None)
        vocab, has_template = len(counter.tokenizer), bool(counter.tokenizer.chat_template)
        lengths = _tokenised_lengths(untokenised, counter, progress)

    if tokenizer:  # Only some of the rows may have been tokenised already.
        lengths = [new or old for new, old in zip(lengths, examples.values(), strict=True)]

    read = " or ".join(
        " + ".join(name for name in columns if name in (*layout.columns, *layout.optional))
        for layout in rows_by_layout
    )
    return {
        "tokenizer": tokenizer,
        "vocab": vocab,
        "read_as": f"{read}, {_treatment(sequences, has_template)}",
        "examples": round(sample.rows_in_file * len(examples) / len(rows)),
        "counted": [[max(1, length) for length in example] for example in lengths],
        "notes": list(_notes(rows, examples, rows_by_layout)),
    }


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"in {place}, {error}") from error


def _examples(
    rows: Mapping[str, Row], layouts: Sequence[Layout]
) -> tuple[Examples, Counter[Layout]]:
    """Return the examples, and how many of them have each layout. An empty row gives none."""
    examples = {}
    rows_by_layout: Counter[Layout] = Counter()
    for place, row in rows.items():
        if layout := layout_of(row, layouts):
            rows_by_layout[layout] += 1
            with _naming(place):
                examples[place] = layout.sequences(row)
    if not examples:
        raise BadInput(
            f"`{layouts[0].columns[0]}` is empty in every row. "
            "Name another with job.dataset_columns="
        )
    return examples, rows_by_layout


def _tokenised_lengths(
    examples: Mapping[str, list[Untokenised]], counter: TokenCounter, progress: Progress
) -> list[list[int]]:
    places = list(examples)
    lengths: list[list[int]] = []
    for start in range(0, len(places), BATCH_EXAMPLES):
        batch = places[start : start + BATCH_EXAMPLES]
        texts: list[Rendered] = []
        for place in batch:
            with _naming(place):
                texts += map(counter.render, examples[place])
        counts = iter(counter.count(texts))
        lengths += [[next(counts) for _ in examples[place]] for place in batch]
        progress("Tokenising", len(lengths), len(places))
    return lengths


def _treatment(sequences: list[Tokenisable], has_template: bool) -> str:
    """Return how the sequences became tokens, in words."""
    kinds = set(map(type, sequences))
    if len(kinds) > 1:
        return "each in its own way"
    if Instruction in kinds:
        wording = "a chat of one turn" if has_template else "Alpaca's prompt"
        return f"assumed to be worded as {wording}"
    if Chat in kinds:
        return "as chats"
    return "as token ids" if int in kinds else "as plain text"


def _notes(
    rows: Mapping[str, Row], examples: Examples, rows_by_layout: Counter[Layout]
) -> Iterator[str]:
    [(layout, _)] = rows_by_layout.most_common(1)
    if len(rows_by_layout) > 1:
        shapes = ", ".join(
            f"{count:,} with {' + '.join(shape.columns)}"
            for shape, count in rows_by_layout.most_common()
        )
        yield (
            f"The rows of job.dataset differ in shape: {shapes}. All are counted, but a tool may "
            "need one shape. To count just one, name it with job.dataset_columns=."
        )
    if empty := [place for place in rows if place not in examples]:
        yield (
            f"Left out: {len(empty):,} of the {counted(len(rows), 'row')} read from job.dataset, "
            f"with nothing in `{layout.columns[0]}`. The first is {empty[0]}."
        )
    if len(rows_by_layout) == 1:
        for column in layout.columns:
            if partly := [place for place in examples if is_empty(rows[place].get(column))]:
                yield (
                    f"`{column}` is empty in {counted(len(partly), 'row')} of job.dataset, whose "
                    f"other columns are counted. The first is {partly[0]}."
                )
    for column in IMAGE_COLUMNS:
        if any(not is_empty(row.get(column)) for row in rows.values()):
            yield f"Only the text of job.dataset is counted, and not what is in `{column}`."
