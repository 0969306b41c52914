"""Tell the format of a dataset's file from its name."""

from pathlib import Path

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
