"""Read the text of `job.data`. The driver does so for its workers, as each torchrun rank does."""

import codecs
from pathlib import Path

from autotune.schema.errors import BadInput
from autotune.schema.units import MIB

MAX_TEXT_BYTES = 16 * MIB


def decode(content: bytes, *, complete: bool = True) -> str:
    """Return UTF-8, or UTF-16 with its byte-order mark, as text with Unix line ends.

    Content that is not `complete` may end in the middle of a character.
    """
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else "utf-8-sig"
    text = codecs.getincrementaldecoder(encoding)().decode(content, final=complete)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_training_text(data: str | None) -> str:
    """Return the start of the file `data`, or Python's language reference if it is None."""
    if data is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    if data.lower().endswith(".parquet"):
        raise BadInput(
            f"job.data={data} is not a text file. A file of examples goes in job.dataset."
        )
    try:
        with Path(data).open("rb") as file:
            content = file.read(MAX_TEXT_BYTES)
        text = decode(content, complete=len(content) < MAX_TEXT_BYTES)
    except OSError as error:
        raise BadInput(
            f"job.data={data} cannot be read: {error.strerror}. Name a text file."
        ) from error
    except UnicodeDecodeError as error:
        raise BadInput(
            f"job.data={data} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise BadInput(f"job.data={data} is a binary file. Name a text file.")
    if not text.strip():
        raise BadInput(f"job.data={data} is empty. Name a file with text in it.")
    return text
