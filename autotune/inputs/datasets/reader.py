"""Read `job.dataset` with the model's tokenizer, and return the lengths of its examples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from autotune.inputs.datasets.formats import dataset_files
from autotune.inputs.datasets.process import cached_answer
from autotune.inputs.datasets.question import NAME_A_TOKENIZER, Question
from autotune.inputs.files import exists, user_path
from autotune.schema.dataset import BYTES_PER_TOKEN, ESTIMATED, DatasetLengths
from autotune.schema.errors import BadInput
from autotune.schema.model import Model
from autotune.schema.tasks import TaskName

VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("*token*.json", "merges.txt", "config.json", "chat_template.*", "*chat_templates/*", "*.py"),
)
# A model's embedding is often padded a little beyond its tokenizer's vocabulary.
MOST_VOCAB_DIFFERENCE = 0.05


def read_dataset(
    file: str, columns: tuple[str, ...], tokenizer: str | None, model: Model, task: TaskName
) -> DatasetLengths:
    """Return the lengths of the file's examples as the task would train on them."""
    path = user_path(file).absolute()
    files = dataset_files(file)
    question = Question(
        files=tuple(map(str, files)),
        task="dpo" if task == "reward" else task,  # Their sequences are the same.
        columns=columns,
        trust_remote_code=model.trust_remote_code,
        file_stamps=tuple(map(_stamp, files)),
    )
    answer = cached_answer(_with_tokenizer(question, tokenizer, model))
    if "refusal" in answer:
        raise BadInput(f"job.dataset={file} cannot be counted: {answer['refusal'].rstrip('.')}.")
    return DatasetLengths(
        path=str(path),
        files=len(files),
        tokenizer=answer["tokenizer"] and tokenizer,
        read_as=answer["read_as"],
        examples=answer["examples"],
        counted=tuple(map(tuple, answer["counted"])),
        notes=(*answer["notes"], *_tokenizer_notes(answer, tokenizer, model)),
    )


def _with_tokenizer(question: Question, source: str | None, model: Model) -> Question:
    """Return the question with its tokenizer, or with why it has none. Token ids need none."""
    if source is None:
        return replace(question, why_no_tokenizer=f"{model.name} comes without a tokenizer")
    if source == ESTIMATED:
        return replace(question, tokenizer=ESTIMATED)
    path = user_path(source).absolute()
    if exists(path):
        folder = path if path.is_dir() else path.parent
        if not _files_in(folder, VOCABULARY_FILES):
            return replace(question, why_no_tokenizer=f"{folder} holds no tokenizer")
        stamps = map(_stamp, _files_in(folder, TOKENIZER_FILES))
        return replace(
            question, tokenizer=str(folder), file_stamps=(*question.file_stamps, *stamps)
        )
    if source.startswith((".", "/", "~")) or source.count("/") != 1:
        raise BadInput(f"job.tokenizer={source} does not exist. {NAME_A_TOKENIZER}.")
    return replace(question, tokenizer=source, revision=_hub_revision(source))


@lru_cache(maxsize=16)
def _hub_revision(hub_id: str) -> str:
    """Return the tokenizer's latest commit, or without a network the one that was downloaded."""
    from huggingface_hub import hf_hub_download  # slow to import, and seldom needed

    try:
        return Path(hf_hub_download(hub_id, "tokenizer_config.json")).parent.name
    except Exception as error:  # the client lets its transport's own errors through
        raise BadInput(
            f"The tokenizer {hub_id} is not a folder here, and cannot be fetched from the Hugging "
            f"Face Hub ({type(error).__name__}). A gated one needs `hf auth login`. "
            f"{NAME_A_TOKENIZER}."
        ) from error


def _files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _stamp(path: Path) -> str:
    """Return what changes whenever a file does. Hashing a large one would take seconds."""
    status = path.stat()
    return f"{path.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _tokenizer_notes(answer: dict[str, Any], source: str | None, model: Model) -> Iterator[str]:
    if answer["tokenizer"] == ESTIMATED:
        yield (
            f"The lengths of job.dataset are assumed, at {BYTES_PER_TOKEN} bytes a token. "
            "To count them, name the model's tokenizer with job.tokenizer=."
        )
    elif answer["vocab"] and abs(answer["vocab"] / model.vocab - 1) > MOST_VOCAB_DIFFERENCE:
        yield (
            f"The tokenizer {source} has {answer['vocab']:,} tokens and {model.name} has "
            f"{model.vocab:,}, so the model's own may give other lengths."
        )
