"""Stream files through the `datasets` library, and keep an even sample of their rows."""

import codecs
import gzip
import heapq
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autotune.inputs.datasets.formats import file_format
from autotune.schema.errors import BadInput
from autotune.schema.text import decode
from autotune.schema.units import MIB, format_bytes

MAX_SAMPLE_ROWS = 20_000
MAX_SAMPLE_BYTES = 16 * MIB
MAX_BYTES_OF_A_ROW = MIB // 8  # A larger row counts as this, so that it does not crowd others out.
MAX_JSON_ARRAY_BYTES = 512 * MIB  # It cannot be streamed.
BATCH_ROWS = 1000
START_BYTES = 64 * 1024
# The multiples of this, modulo 1, are spread evenly and have no period. So the rows with the
# lowest come from all parts of a file alike, however it is sorted or interleaved.
GOLDEN_RATIO = (5**0.5 - 1) / 2
STARTS_WITH_A_MESSAGE = re.compile(r'\[\s*\{\s*"(role|from)"')

Row = dict[str, Any]
Progress = Callable[[str, int, int | None], None]
"""It is told the name of a stage, the rows that are done, and all the rows if that is known."""


@dataclass(frozen=True)
class Sample:
    """A sample is some or all of a file's rows."""

    rows: dict[str, Row]
    """Each row by its place, such as "line 7", in the file's order."""
    rows_in_file: int


class KeptRow(NamedTuple):
    """This is a row of the sample. As a tuple, the next to be dropped sorts first."""

    negative_rank: float
    number_in_all: int
    size_bytes: int
    cells: Row
    file: Path
    number: int
    """Its number in its own file, from 1."""
    is_line: bool


class Batch(NamedTuple):
    """A batch is some rows that follow each other in a file."""

    table: pa.Table
    file: Path
    rows_before: int
    is_lines: bool
    """Whether its rows are lines of JSON that are not parsed yet."""


def read_sample(files: Sequence[Path], progress: Progress) -> Sample:
    """Return the files' rows, or as many as can be tokenised in a few seconds."""
    # The library would otherwise report each use of a builder to its makers.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    names_files = len(files) > 1
    batches = (batch for file in files for batch in _batches(file, names_files))
    kept, rows_in_file = _even_sample(_with_progress(batches, files, progress))
    rows = {}
    for row in kept:
        place = f"{'line' if row.is_line else 'example'} {row.number}"
        if names_files:
            place += f" of {row.file.name}"
        rows[place] = _parse_line(place, row.cells["text"]) if row.is_line else row.cells
    return Sample(rows, rows_in_file)


def _batches(path: Path, names_file: bool) -> Iterator[Batch]:
    kind = file_format(path)
    with TemporaryDirectory() as scratch, _explaining(path.name if names_file else "it", kind):
        builder, options = _builder(path, kind)
        # The library takes a name as a pattern, so it gets a plain one.
        link = Path(scratch, f"data.{kind}.gz" if _is_gzip(path) else f"data.{kind}")
        link.symlink_to(path)
        stream = datasets.load_dataset(
            builder,
            data_files=str(link),
            split="train",
            streaming=True,  # Nothing is copied to a cache.
            cache_dir=scratch,
            **options,
        )
        rows_before = 0
        for table in stream.with_format("arrow").iter(batch_size=BATCH_ROWS):
            yield Batch(table, path, rows_before, is_lines=builder == "text")
            rows_before += len(table)


@contextmanager
def _explaining(subject: str, kind: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into a sentence about it."""
    try:
        with warnings.catch_warnings():
            # pandas only warns when it drops the cells that a row has too many.
            warnings.simplefilter("error", pd.errors.ParserWarning)
            yield
    except BadInput as error:
        raise BadInput(f"{subject} {error}") from error
    except UnicodeError as error:
        raise BadInput(f"{subject} is not UTF-8 text. Save it as UTF-8") from error
    except pd.errors.ParserWarning as error:
        raise BadInput(
            f"{subject} has a row with more cells than the header. Put its text in quotes"
        ) from error
    except Exception as error:  # The library lets through the errors of all its parsers.
        reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise BadInput(f"{subject} is not valid {kind.upper()}: {reason}") from error


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _builder(path: Path, kind: str) -> tuple[str, dict[str, Any]]:
    """Return the name of the library's builder for the file, and its options."""
    if kind == "parquet":
        return "parquet", {"batch_size": BATCH_ROWS}
    with gzip.open(path) if _is_gzip(path) else path.open("rb") as file:
        start = file.read(START_BYTES)
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    first_line = decode(start, complete=False).lstrip().partition("\n")[0].rstrip()
    if not first_line:
        raise BadInput("is empty")
    if kind == "csv":
        return "csv", _csv_options(path, first_line, encoding)
    # A file of one chat a line starts with a bracket too.
    is_line_of_messages = STARTS_WITH_A_MESSAGE.match(first_line)
    if first_line == "{" or (first_line.startswith("[") and not is_line_of_messages):
        if path.stat().st_size > MAX_JSON_ARRAY_BYTES:
            raise BadInput(
                f"is one JSON document of over {format_bytes(MAX_JSON_ARRAY_BYTES)}, which "
                "cannot be read in parts. Save it as JSONL or Parquet"
            )
        return "json", {"encoding": encoding if is_utf16 else "utf-8"}
    # As lines of text, only the sample is parsed, and rows need not all have the same keys.
    return "text", {"encoding": encoding}


def _csv_options(path: Path, header: str, encoding: str) -> dict[str, Any]:
    separator = max(",;\t", key=header.count)
    if path.suffix.lower() == ".tsv":
        separator = "\t"
    options: dict[str, Any] = {"sep": separator, "encoding": encoding, "index_col": False}
    if header.startswith("sep=") and len(header) == len("sep=;"):  # Excel's hint
        options |= {"sep": header[-1], "skiprows": 1}
    columns = pd.read_csv(path, nrows=0, **options).columns
    return options | {
        "chunksize": BATCH_ROWS,
        # Every cell is text, even 007 and None.
        "features": datasets.Features({name: datasets.Value("string") for name in columns}),
        "na_filter": False,
    }


def _with_progress(
    batches: Iterator[Batch], files: Sequence[Path], progress: Progress
) -> Iterator[Batch]:
    """Yield the batches, and report the rows so far, with their total if that can be judged."""
    stated_rows = None
    if all(file_format(file) == "parquet" for file in files):
        with suppress(pa.ArrowException, OSError):  # Reading the file will say what is wrong.
            stated_rows = sum(pq.read_metadata(file).num_rows for file in files)
    is_gzip = any(map(_is_gzip, files))
    total_bytes = sum(file.stat().st_size for file in files)
    rows = read_bytes = 0
    for batch in batches:
        rows += len(batch.table)
        read_bytes += batch.table.nbytes
        rows_by_size = max(rows, rows * total_bytes // max(1, read_bytes))
        progress("Reading", rows, None if is_gzip else stated_rows or rows_by_size)
        yield batch


def _even_sample(batches: Iterator[Batch]) -> tuple[list[KeptRow], int]:
    """Return the sampled rows in their order, and how many rows there are in all."""
    kept: list[KeptRow] = []  # a heap, with the highest rank on top
    kept_bytes = rows_seen = rows_in_file = 0
    rank_limit = 1.0
    for table, file, rows_before, is_lines in batches:
        is_row = np.ones(len(table), dtype=bool)
        if is_lines:  # A blank line is no example.
            is_row = pc.match_substring_regex(table["text"], r"\S").to_numpy()
        rows_in_file += int(is_row.sum())
        ranks = (rows_seen + 1 + np.arange(len(table))) * GOLDEN_RATIO % 1
        [chosen] = np.nonzero(is_row & (ranks < rank_limit))
        for index, cells in zip(chosen.tolist(), _as_rows(table.take(chosen)), strict=True):
            row = KeptRow(
                negative_rank=-float(ranks[index]),
                number_in_all=rows_seen + index + 1,
                size_bytes=min(len(repr(cells)), MAX_BYTES_OF_A_ROW),
                cells=cells,
                file=file,
                number=rows_before + index + 1,
                is_line=is_lines,
            )
            heapq.heappush(kept, row)
            kept_bytes += row.size_bytes
        rows_seen += len(table)
        while len(kept) > MAX_SAMPLE_ROWS or kept_bytes > MAX_SAMPLE_BYTES:
            dropped = heapq.heappop(kept)
            rank_limit = -dropped.negative_rank
            kept_bytes -= dropped.size_bytes
    return sorted(kept, key=lambda row: row.number_in_all), rows_in_file


def _as_rows(table: pa.Table) -> list[Row]:
    """Return the table's rows. The library holds a value whose type varies as JSON, to decode."""
    rows: list[Row] = table.to_pylist()
    with_json = [field for field in table.schema if "arrow.json" in str(field.type)]
    if not with_json:
        return rows
    features = datasets.Features.from_arrow_schema(pa.schema(with_json))
    return [row | features.decode_example({name: row[name] for name in features}) for row in rows]


def _parse_line(place: str, line: str) -> Row:
    try:
        row = json.loads(line.removeprefix("\N{BYTE ORDER MARK}"))  # Joined files keep theirs.
    except (ValueError, RecursionError) as error:
        reason = "it is too large"
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadInput(f"{place} is not valid JSON ({reason}). Mend or remove it") from error
    if row is None:
        return {}
    if isinstance(row, list):
        return {"messages": row}
    if not isinstance(row, dict):
        raise BadInput(f'{place} is not an object, such as {{"text": "..."}}')
    return row
