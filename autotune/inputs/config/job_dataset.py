"""Fill in the `job` section from `job.dataset`: its lengths, its maximum length and an epoch."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.typed import convert
from autotune.schema.dataset import GRPO_COMPLETION_LEN, DatasetLengths, epoch_tokens, precise_share
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.model import Model
from autotune.schema.tasks import TaskName, tasks_of

Section = dict[str, Any]


def dataset_of(section: Section, model: Model, task: TaskName) -> DatasetLengths | None:
    """Return the lengths of `job.dataset`, or None if the section names none."""
    file = convert("job.dataset", section.get("dataset"), str | None)
    if file is None:
        return None
    lengths = section.get("lengths")
    # Those that a saved config holds give way to the dataset.
    if lengths is not None and not (isinstance(lengths, dict) and "strata" in lengths):
        raise BadInput(
            f"job.dataset={file} and job.lengths both give the sequences' lengths. "
            "Leave one of them out."
        )
    if model.kind not in ("decoder", "encoder"):
        raise BadInput(
            f"job.dataset={file} needs a model that reads one sequence of text, and {model.name} "
            "does not. Give its sizes with job.seq_len, job.source_len or job.lengths."
        )
    if task not in tasks_of(model.kind):
        raise BadInput(
            f"{model.name} cannot do job.task={task}. "
            f"Choose from: {', '.join(tasks_of(model.kind))}."
        )
    from autotune.inputs.datasets.reader import read_dataset  # Most plans have no dataset.

    tokenizer = convert("job.tokenizer", section.get("tokenizer"), str | None)
    return read_dataset(file, column_names(section.get("dataset_columns")), tokenizer, model, task)


def column_names(given: Any) -> tuple[str, ...]:
    """Return the names in `job.dataset_columns`: a list, or text such as a+b, a,b or [a, b]."""
    if not isinstance(given, list | tuple):
        text = "" if given is None else str(given).strip()
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        given = [name.strip(" '\"") for name in re.split("[+,]", text)]
    return tuple(name for name in (str(name).strip() for name in given) if name)


def refuse_dataset_beside_command(typed: Mapping[str, Any]) -> None:
    """Refuse `job.dataset` in the sweep of a command, whose trials train on its own data."""
    if file := typed.get("job.dataset"):
        raise BadInput(
            f"job.dataset={file} cannot be used in a sweep of a command after --, which measures "
            "the data that the command itself loads. Leave it out, or use `autotune plan`."
        )


def with_dataset(
    section: Section, dataset: DatasetLengths, model: Model
) -> tuple[Section, list[str]]:
    """Return the section with what the dataset decides, and notes for the user."""
    if section["task"] == "grpo":
        sizes, notes = _sizes_of_prompts(section, dataset)
    else:
        sizes, notes = _sizes_of_examples(section, dataset, model)
    values = section | sizes | {"dataset": dataset.path}
    if values.get("tokens") is None:
        values["tokens"] = epoch_tokens(dataset, section["task"], sizes["seq_len"])
        notes.append(
            f"job.tokens is not set, so it is one epoch: {values['tokens']:,}. Times, costs and "
            "an export's steps are for that. Set a multiple of it for more epochs."
        )
    return values, [*dataset.notes, *_sample_notes(dataset), *notes]


def _sizes_of_examples(
    section: Section, dataset: DatasetLengths, model: Model
) -> tuple[Section, list[str]]:
    notes = []
    if section["seq_len"] == AUTO:
        seq_len = min([dataset.covering_length, *_context_limits(model)])
        whole_share = 1 - dataset.cut_at(seq_len).examples_cut_share
        if whole_share < 1 or dataset.is_sampled:
            notes.append(
                f"job.seq_len is not set, so it is {seq_len}, which holds "
                f"{precise_share(whole_share)} of the examples whole. Set that maximum length in "
                "your training, or a longer example may run out of memory."
            )
    else:
        seq_len = _positive("seq_len", section["seq_len"])
        if cut_share := dataset.cut_at(seq_len).examples_cut_share:
            notes.append(
                f"job.seq_len={seq_len} cuts {precise_share(cut_share)} of job.dataset's examples."
            )
        is_packed = convert("job.packing", section.get("packing", False), bool)
        if dataset.longest < seq_len and not (is_packed or dataset.is_sampled):
            notes.append(
                f"No example reaches job.seq_len={seq_len}, "
                f"so memory is judged on the longest, of {dataset.longest:,}."
            )
            seq_len = dataset.longest
    lengths = dataset.lengths_within(seq_len)
    if section["seq_len"] == AUTO:  # A saved config would otherwise lower the round length.
        lengths = replace(lengths, max=seq_len)
    return {"seq_len": seq_len, "lengths": lengths}, notes


def _sizes_of_prompts(section: Section, dataset: DatasetLengths) -> tuple[Section, list[str]]:
    """Return GRPO's sizes. The file gives only the prompts, and the rest is generated."""
    notes = []
    prompt_len = convert("job.prompt_len", section.get("prompt_len", 0), int)
    if not prompt_len:
        prompt_len = dataset.covering_length
        whole_share = 1 - dataset.cut_at(prompt_len).examples_cut_share
        notes.append(
            f"job.prompt_len is not set, so it is {prompt_len}, which holds "
            f"{precise_share(whole_share)} of the prompts whole. Train on no longer ones."
        )
    if section["seq_len"] == AUTO:
        seq_len = prompt_len + GRPO_COMPLETION_LEN
        notes.append(
            f"job.seq_len is not set, so each completion is assumed to have {GRPO_COMPLETION_LEN} "
            "tokens. Set it to the prompt's and the completion's length together."
        )
    else:
        seq_len = _positive("seq_len", section["seq_len"])
    return {"prompt_len": prompt_len, "seq_len": seq_len, "lengths": None}, notes


def _positive(name: str, given: Any) -> int:
    value: int = convert(f"job.{name}", given, int)
    require_positive("job", **{name: value})
    return value


def _context_limits(model: Model) -> Iterator[int]:
    """Yield the longest context that the model is built for, if that is known."""
    if model.learned_positions:
        yield model.learned_positions
    if model.max_position_embeddings:
        yield model.max_position_embeddings


def _sample_notes(dataset: DatasetLengths) -> Iterator[str]:
    if dataset.is_sampled:
        yield (
            f"job.dataset is large, so {len(dataset.counted):,} of its {dataset.examples:,} "
            "examples were counted, spread evenly over the file. Its longest may have been missed."
        )
