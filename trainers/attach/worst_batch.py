"""Find the longest rows of the training data, and make the worst micro-batch of them."""

import heapq
import itertools
import operator
import time
from collections.abc import Iterable, Mapping, Sized
from functools import reduce
from typing import Any

import torch

from .counting import count

MOST_SCAN_S = 30
"""Rows that must be tokenised one by one are looked at for this long."""
MOST_STREAMED_ROWS = 2000
LONGEST_ROWS_KEPT = 1024
LENGTHS_REPORTED = 4096
# The columns of each sequence that the model sees of a row. A DPO row has two sequences.
LAYOUTS = (
    [("input_ids",)],
    [("prompt_ids", "chosen_ids"), ("prompt_ids", "rejected_ids")],
    [("prompt_input_ids", "chosen_input_ids"), ("prompt_input_ids", "rejected_input_ids")],
    [("chosen_input_ids",), ("rejected_input_ids",)],
    [("chosen_ids",), ("rejected_ids",)],
)


def scan(trainer: Any) -> dict[str, Any] | None:
    """Return the data's longest rows and a sample of its lengths, or None if it is a stream."""
    dataset = trainer.train_dataset
    if is_stream(dataset):
        return None
    sequences = _stored_lengths(dataset)
    if sequences is None:
        sequences = _measure((dataset[index] for index in range(len(dataset))), trainer)
    by_longest = heapq.nlargest(
        LONGEST_ROWS_KEPT, range(len(sequences)), key=lambda index: max(sequences[index])
    )
    lengths = sorted(map(sum, sequences))
    stride = max(1, len(lengths) // LENGTHS_REPORTED)
    in_pairs = sorted(length for row in sequences if len(row) > 1 for length in row)
    return {
        "rows": len(dataset),
        "rows_seen": len(sequences),
        "indices": by_longest,
        "lengths": [] if generates(trainer) else lengths[::-stride],
        "lengths_in_pairs": in_pairs[::-stride],
    }


def is_stream(dataset: Any) -> bool:
    """Return whether the rows can only be read in order."""
    return isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized)


def generates(trainer: Any) -> bool:
    """Return whether the trainer generates its own sequences from prompts, as GRPO's does."""
    return hasattr(trainer.args, "generation_batch_size")


def worst_micro_batch(trainer: Any, longest: dict[str, Any] | None) -> tuple[Any, str]:
    """Return the micro-batch of the longest rows, and what it may have missed, if anything."""
    from accelerate.utils import send_to_device

    loader = data_loader_of(trainer)
    size = trainer._train_batch_size
    if generates(trainer):
        size *= trainer.args.steps_per_generation
    caveat = ""
    if longest is None:
        seen = list(itertools.islice(trainer.train_dataset, MOST_STREAMED_ROWS))
        lengths = _measure(seen, trainer)
        order = sorted(range(len(lengths)), key=lambda index: -max(lengths[index]))
        rows = [seen[index] for index in order]
        caveat = f"the longest of the first {len(lengths):,} rows of the stream"
    else:
        rows = [loader.dataset[index] for index in longest["indices"][:size]]
        if longest["rows_seen"] < longest["rows"]:
            caveat = f"the longest of the first {longest['rows_seen']:,} rows"
    if generates(trainer):
        rows = rows[:1]  # A prompt is repeated for each of its completions.
        _force_long_completions(trainer)
    batch = loader.collate_fn(list(itertools.islice(itertools.cycle(rows), size)))
    return send_to_device(batch, trainer.args.device), caveat


def data_loader_of(trainer: Any) -> Any:
    """Return torch's own data loader, from inside the wrappers of Accelerate and the tools."""
    loader = trainer.callback_handler.train_dataloader
    while not hasattr(loader, "collate_fn") and hasattr(loader, "dataloader"):
        loader = loader.dataloader
    return loader


def _force_long_completions(trainer: Any) -> None:
    if hasattr(trainer, "generation_config"):  # With vLLM, there is none.
        trainer.generation_config.min_new_tokens = trainer.args.max_completion_length
    trainer._buffered_inputs = None  # so that this step generates


def _stored_lengths(dataset: Any) -> list[tuple[int, ...]] | None:
    """Return the lengths in a tokenised Hugging Face dataset, from its offsets alone."""
    columns = getattr(dataset, "column_names", None) or []
    layout = _layout_for(columns)
    if layout is None or not hasattr(dataset, "_indices") or dataset.format["type"] == "custom":
        return None
    import pyarrow.compute

    def lengths_in(column: str) -> Any:
        lengths = pyarrow.compute.list_value_length(dataset.data.column(column))
        if dataset._indices is not None:  # It was shuffled, filtered or split.
            lengths = lengths.take(dataset._indices.column(0))
        return lengths.to_numpy()

    sequences = [reduce(operator.add, map(lengths_in, parts)).tolist() for parts in layout]
    return list(zip(*sequences, strict=True))


def _measure(rows: Iterable[Any], trainer: Any) -> list[tuple[int, ...]]:
    deadline_s = time.monotonic() + MOST_SCAN_S
    lengths = []
    for row in rows:
        lengths.append(_lengths_of(row, trainer))
        if time.monotonic() > deadline_s:
            break
    return lengths


def _lengths_of(row: Any, trainer: Any) -> tuple[int, ...]:
    """Return the length of each of the row's sequences. A prompt's is in characters."""
    if generates(trainer):
        return (len(str(row.get("prompt", row))),)
    layout = _layout_for(row) if isinstance(row, Mapping) else None
    if layout:
        return tuple(sum(len(row[column]) for column in parts) for parts in layout)
    batch = trainer.data_collator([row])  # The collator tokenises.
    return (count([batch])["padded"] if isinstance(batch, Mapping) else 1,)


def _layout_for(columns: Any) -> Any:
    for layout in LAYOUTS:
        if all(column in columns for parts in layout for column in parts):
            return layout
    return None
