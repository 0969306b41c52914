"""Stream a file through the `datasets` library, and keep an even sample of its rows."""

import codecs
import gzip
import heapq
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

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

Row = dict[str, Any]
Progress = Callable[[str, int, int | None], None]
"""It is told the name of a stage, the rows that are done, and all the rows if that is known."""


@dataclass(frozen=True)
class Sample:
    """A sample is some or all of a file's rows."""

    rows: dict[str, Row]
    """Each row by its place, such as "line 7", in the file's order."""
    rows_in_file: int


def read_sample(path: Path, progress: Progress) -> Sample:
    """Return the file's rows, or as many as can be tokenised in a few seconds."""
    # The library would otherwise report each use of a builder to its makers.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    kind = file_format(path)
    try:
        with TemporaryDirectory() as scratch, warnings.catch_warnings():
            # pandas only warns when it drops the cells that a row has too many.
            warnings.simplefilter("error", pd.errors.ParserWarning)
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
            tables = stream.with_format("arrow").iter(batch_size=BATCH_ROWS)
            rows, rows_in_file = _even_sample(_with_progress(tables, path, progress), builder)
    except BadInput:
        raise
    except UnicodeError as error:
        raise BadInput("it is not UTF-8 text. Save it as UTF-8") from error
    except pd.errors.ParserWarning as error:
        raise BadInput("a row has more cells than the header. Put its text in quotes") from error
    except Exception as error:  # The library lets through the errors of all its parsers.
        reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise BadInput(f"it is not valid {kind.upper()}: {reason}") from error
    if builder == "text":
        parsed = {f"line {number}": _parse_line(number, row["text"]) for number, row in rows}
        return Sample(parsed, rows_in_file)
    return Sample({f"example {number}": row for number, row in rows}, rows_in_file)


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
        raise BadInput("it is empty")
    if kind == "csv":
        return "csv", _csv_options(path, first_line, encoding)
    if first_line.startswith("[") or first_line == "{":
        if path.stat().st_size > MAX_JSON_ARRAY_BYTES:
            raise BadInput(
                f"it is one JSON document of over {format_bytes(MAX_JSON_ARRAY_BYTES)}, which "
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
    tables: Iterator[pa.Table], path: Path, progress: Progress
) -> Iterator[pa.Table]:
    total_rows = pq.read_metadata(path).num_rows if file_format(path) == "parquet" else None
    file_bytes = path.stat().st_size
    rows = read_bytes = 0
    for table in tables:
        rows += len(table)
        read_bytes += table.nbytes
        rows_by_size = max(rows, rows * file_bytes // max(1, read_bytes))
        progress("Reading", rows, None if _is_gzip(path) else total_rows or rows_by_size)
        yield table


def _even_sample(tables: Iterator[pa.Table], builder: str) -> tuple[list[tuple[int, Row]], int]:
    """Return the sampled rows with their numbers, and how many rows there are in all."""
    kept: list[tuple[float, int, int, Row]] = []  # a heap, with the highest rank on top
    kept_bytes = rows_seen = rows_in_file = 0
    rank_limit = 1.0
    for table in tables:
        numbers = rows_seen + 1 + np.arange(len(table))
        rows_seen += len(table)
        is_row = np.ones(len(table), dtype=bool)
        if builder == "text":  # A blank line is no example.
            is_row = pc.match_substring_regex(table["text"], r"\S").to_numpy()
        rows_in_file += int(is_row.sum())
        ranks = numbers * GOLDEN_RATIO % 1
        [chosen] = np.nonzero(is_row & (ranks < rank_limit))
        for index, row in zip(chosen, _as_rows(table.take(chosen)), strict=True):
            row_bytes = min(len(repr(row)), MAX_BYTES_OF_A_ROW)
            heapq.heappush(kept, (-float(ranks[index]), int(numbers[index]), row_bytes, row))
            kept_bytes += row_bytes
        while len(kept) > MAX_SAMPLE_ROWS or kept_bytes > MAX_SAMPLE_BYTES:
            negative_rank, _, row_bytes, _ = heapq.heappop(kept)
            rank_limit = -negative_rank
            kept_bytes -= row_bytes
    return sorted((number, row) for _, number, _, row in kept), rows_in_file


def _as_rows(table: pa.Table) -> list[Row]:
    """Return the table's rows. The library holds a value whose type varies as JSON, to decode."""
    rows: list[Row] = table.to_pylist()
    with_json = [field for field in table.schema if "arrow.json" in str(field.type)]
    if not with_json:
        return rows
    features = datasets.Features.from_arrow_schema(pa.schema(with_json))
    return [row | features.decode_example({name: row[name] for name in features}) for row in rows]


def _parse_line(number: int, line: str) -> Row:
    try:
        row = json.loads(line.removeprefix("\N{BYTE ORDER MARK}"))  # Joined files keep theirs.
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else "it is too large"
        raise BadInput(f"line {number} is not valid JSON ({reason}). Mend or remove it") from error
    if not isinstance(row, dict):
        raise BadInput(f'line {number} is not an object, such as {{"text": "..."}}')
    return row
