"""Take the part of a log that tells of a crash, and sort its lines by the rank that wrote them."""

import codecs
import io
import re
import sys
from collections import defaultdict, deque
from pathlib import Path
from typing import BinaryIO

from autotune.inputs.logs.log_file import COLOUR
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB, format_bytes

STANDARD_INPUT = "-"
MAX_LOG_BYTES = GIB
BLOCK_BYTES = 2**18
KEPT_BLOCKS = 4
# A plain search for these is fast enough for a whole log. The patterns then see a few blocks.
HINTS = ("out of memory", "OutOfMemory", "ALLOC_FAILED", "Failed to CUDA", "DefaultCPUAllocator")

TIMESTAMP = re.compile(r"^\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:[\d.,:+]+Z?\]?\s")
# These are the prefixes of torch and torchrun, of Ray, and of srun --label and pdsh.
RANK_PREFIX = re.compile(
    r"(?:\s*(?:\[(?:rank|default)\d+\]:|\(\w+ pid=\d+[^)]{0,60}\)|[a-z0-9.-]{0,60}\d: ))+"
)


def read_crash_text(log: Path) -> str:
    """Return the log around its last sign of running out of memory, or else its end."""
    try:
        if str(log) == STANDARD_INPUT:
            return _near_the_crash(sys.stdin.buffer, log)
        with log.open("rb") as file:
            _check_size(log, log.stat().st_size)
            return _near_the_crash(file, log)
    except OSError as error:
        raise BadInput(
            f"--log {log} cannot be read: {error.strerror or error}. "
            "Name the file that holds the run's output, or - for standard input."
        ) from error


def text_by_rank(text: str) -> list[str]:
    """Return what each rank wrote, without its prefix. A wrapped line stays with its start."""
    lines_by_prefix = defaultdict(list)
    prefix = ""
    for line in text.splitlines():
        unstamped = TIMESTAMP.sub("", line)
        if found := RANK_PREFIX.match(unstamped):
            prefix, unstamped = found[0].strip(), unstamped[found.end() :]
        lines_by_prefix[prefix].append(unstamped)
    return ["\n".join(lines) for lines in lines_by_prefix.values()]


def _near_the_crash(file: BinaryIO, log: Path) -> str:
    block = file.read(BLOCK_BYTES)
    # PowerShell's `>` writes UTF-16. Any program may have left bytes that are not text.
    is_utf16 = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    characters = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")("replace")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    recent: deque[str] = deque(maxlen=KEPT_BLOCKS)
    near: list[str] = []
    read_bytes = 0
    follows_a_hint = False
    while block:
        read_bytes += len(block)
        _check_size(log, read_bytes)
        recent.append(decoder.decode(block))
        has_hint = any(hint in recent[-1] for hint in HINTS)
        if has_hint or follows_a_hint:  # A message may end in the next block.
            near = list(recent)
        follows_a_hint = has_hint
        block = file.read(BLOCK_BYTES)
    return COLOUR.sub("", "".join(near or recent))


def _check_size(log: Path, size_bytes: int) -> None:
    if size_bytes > MAX_LOG_BYTES:
        raise BadInput(
            f"--log {log} is over {format_bytes(MAX_LOG_BYTES)}. "
            "Give its end: tail -c 10M FILE | autotune explain --log - ..."
        )
