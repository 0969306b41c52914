"""Find a dataset's files, and tell their format from their names."""

import glob
import os
import re
from pathlib import Path

from autotune.inputs.files import exists, user_path
from autotune.schema.errors import BadInput

FORMAT_BY_SUFFIX = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
}
HELD_OUT_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|eval|dev)(?![a-z])")


def format_by_name(path: Path) -> str | None:
    """Return `json`, `parquet` or `csv`, or None if the name is not a dataset's."""
    return FORMAT_BY_SUFFIX.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def file_format(path: Path) -> str:
    """Return the file's format, or raise BadInput."""
    kind = format_by_name(path)
    if kind is None:
        raise BadInput(
            f"job.dataset={path} must end in one of {', '.join(FORMAT_BY_SUFFIX)}. "
            "A plain text for the built-in trainer's trials goes in job.data."
        )
    return kind


def dataset_files(given: str) -> list[Path]:
    """Return the file that `job.dataset` names, or the shards in its folder or of its pattern."""
    path = user_path(given).absolute()
    if not exists(path):
        # As a pattern, the name of the working folder might not match itself.
        matches = glob.glob(str(user_path(given)))  # noqa: PTH207
        files = sorted(Path(match).absolute() for match in matches if Path(match).is_file())
    elif path.is_dir():
        files = _shards_in(path, given)
    else:
        files = [path] if path.is_file() else []
    if not files:
        state = "holds no dataset" if exists(path) else "does not exist"
        raise BadInput(
            f"job.dataset={given} {state}. Name a JSONL, JSON, Parquet or CSV file on this "
            "machine, or a folder of them. `Dataset.to_parquet` saves a dataset of the hub as one."
        )
    for file in files:
        file_format(file)
        if not os.access(file, os.R_OK):
            raise BadInput(f"job.dataset={given} cannot be read: Permission denied on {file.name}.")
    return files


def _shards_in(folder: Path, given: str) -> list[Path]:
    """Return the folder's files, unless some of them are plainly not for training."""
    files = [file for file in sorted(folder.glob("[!.]*")) if format_by_name(file)]
    files = [file for file in files if file.is_file()]
    held_out = [file for file in files if HELD_OUT_SPLIT.search(file.name.lower())]
    if len({file.suffix for file in files}) > 1 or 0 < len(held_out) < len(files):
        names = ", ".join(file.name for file in files[:5]) + (", ..." if len(files) > 5 else "")
        raise BadInput(
            f"job.dataset={given} holds several formats or splits: {names}. Name the files to "
            f"train on with a pattern in quotes, such as 'job.dataset={Path(given, 'train*')}'."
        )
    return files
