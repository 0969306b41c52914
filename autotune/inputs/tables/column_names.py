"""Match the names in a table's header to a run table's columns.

A name that can mean only one column is read as that column. One that merely resembles a column is
never guessed at: it gets an error or a note.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path

from autotune.inputs.tables.columns import COLUMNS
from autotune.inputs.tables.csv_file import CsvTable
from autotune.inputs.tables.foreign_names import (
    HINTS_BY_COLUMN,
    RELATED_BY_COLUMN,
    SYNONYMS_BY_COLUMN,
)
from autotune.schema.errors import BadInput
from autotune.schema.recipe import EXTRA_PREFIX
from autotune.schema.stages import STAGE_FIELDS

# A column may be named as its setting is, as in recipe.tp.
SECTIONS = ("model", "job", "cluster", "recipe")
# These words leave a name's subject as it is, as the last words of zero_stage and step_time_ms do.
FILLER_WORDS = frozenset(
    {"num", "n", "number", "of", "use", "uses", "enable", "enabled", "is", "with"}
    | {"size", "degree", "count", "stage", "level"}
    | {"mode", "type", "name", "policy", "method", "strategy"}
    | {"s", "ms", "sec", "second", "seconds", "gib", "gb", "mib", "mb", "bytes"}
)
# A table that has one column of a pair does not lack the other.
ALTERNATIVE_COLUMNS = (
    ("step_time_s", "tokens_per_s_per_device"),
    ("peak_reserved_gib", "peak_allocated_gib"),
    ("devices", "dp"),
)
MIN_LETTERS_FOR_ONE_TYPO = 4  # a shorter word is one typo away from too many others
MIN_LETTERS_FOR_TWO_TYPOS = 11


def column_synonyms() -> dict[str, str]:
    """Return the column that each of the other accepted names stands for."""
    synonyms = {f"{section}.{column}": column for section in SECTIONS for column in COLUMNS}
    for column, names in SYNONYMS_BY_COLUMN.items():
        synonyms.update(dict.fromkeys(names.split(), column))
    return synonyms


def with_standard_names(
    path: Path, table: CsvTable, may_be_a_setting: Callable[[str, str], bool]
) -> CsvTable:
    """Return the table with its synonyms renamed, and with notes that say so.

    Raises BadInput if an unknown column resembles one that the table lacks, and has a cell that
    `may_be_a_setting` of that column, since a default would silently stand in for it. Any other
    resemblance gets only a note.
    """
    synonyms = column_synonyms()
    renamed = replace(table, columns=[synonyms.get(name, name) for name in table.columns])
    notes = [
        *_notes_on_synonyms(path, table, synonyms),
        *_check_unknown_columns(path, renamed, may_be_a_setting),
    ]
    return replace(renamed, notes=tuple(notes))


def is_misspelling(word: str, correct: str) -> bool:
    """Return whether the two differ only by a letter or two dropped, added, changed or swapped."""
    word = _letters(word)
    correct = _letters(correct)
    if min(len(word), len(correct)) < MIN_LETTERS_FOR_ONE_TYPO:
        return False
    # Another first letter usually makes another word: dp_overlap is not tp_overlap, and v_head_dim
    # is not head_dim. So only a swap of the first two letters counts.
    if word[0] != correct[0]:
        return word == correct[1] + correct[0] + correct[2:]
    blocks = SequenceMatcher(None, word, correct).get_matching_blocks()
    typos = max(len(word), len(correct)) - sum(block.size for block in blocks)
    allowed_typos = 2 if len(correct) >= MIN_LETTERS_FOR_TWO_TYPOS else 1
    return typos <= allowed_typos


def _notes_on_synonyms(path: Path, table: CsvTable, synonyms: dict[str, str]) -> list[str]:
    """Return a note of the columns that are read under another name, if there are any."""
    written_by_column: dict[str, str] = {}
    for written, name in zip(map(str.strip, table.header), table.columns, strict=True):
        column = synonyms.get(name)
        if column is None or column in table.columns:
            continue
        if column in written_by_column:
            raise BadInput(
                f"{path} has {column} twice, as {written_by_column[column]} and as {written}. "
                "Keep one."
            )
        written_by_column[column] = written
    if not written_by_column:
        return []
    readings = [f"{written} as {column}" for column, written in written_by_column.items()]
    return [f"Read {', '.join(readings)}."]


def _check_unknown_columns(
    path: Path, table: CsvTable, may_be_a_setting: Callable[[str, str], bool]
) -> list[str]:
    """Raise BadInput for unknown columns that look like settings, or else return notes on them."""
    lacking = _columns_lacking(table.columns)
    notes = []
    lookalikes = []
    for index, name in enumerate(table.columns):
        if name in COLUMNS or name.startswith(EXTRA_PREFIX):
            continue
        written = table.header[index].strip()
        resembled = list(_columns_resembled(name, lacking))
        cells = {row[index].strip().lower() for row in table.rows} if resembled else set()
        if any(may_be_a_setting(column, cell) for column in resembled for cell in cells):
            lookalikes.append(f"{written} looks like {' or '.join(resembled)}")
            continue
        candidates = resembled or _columns_hinted(name, lacking)
        if candidates:
            notes.append(
                f"The column {written} is not read. "
                f"To have it used, give it as {' or '.join(candidates)}."
            )
    if lookalikes:
        raise BadInput(
            f"In the header of {path}, {'; '.join(lookalikes)}. Such a column is not read, so a "
            "default would be used. Rename it if it means the same. If not, add the column that "
            "it looks like, which may be empty."
        )
    return notes


def _columns_lacking(present: Collection[str]) -> list[str]:
    covered = {*present, "pools"}  # Only a sweep writes that, and a `pool` is likely a label.
    for pair in ALTERNATIVE_COLUMNS:
        if covered.intersection(pair):
            covered.update(pair)
    return [column for column in COLUMNS if column not in covered]


def _columns_resembled(name: str, columns: Collection[str]) -> Iterator[str]:
    """Yield the columns that a header's name may have been meant for."""
    without_section = re.split(r"[./]", name)[-1]  # as in a tracker's params.tp or config/tp
    subjects = {_subject(name), _subject(without_section)} - {""}
    for column in columns:
        spellings = [column, *SYNONYMS_BY_COLUMN.get(column, "").split()]
        related = RELATED_BY_COLUMN.get(column, "").split()
        same_subject = any(_subject(spelling) in subjects for spelling in spellings + related)
        if column in STAGE_FIELDS and "stage" not in name:  # There, that word is no filler.
            same_subject = False
        if same_subject or any(is_misspelling(name, spelling) for spelling in spellings):
            yield column


def _columns_hinted(name: str, columns: Collection[str]) -> list[str]:
    """Return the columns that some word in a header's name hints at."""
    words = set(re.findall(r"[a-z]+", name.lower()))
    return [
        column
        for column, hints in HINTS_BY_COLUMN.items()
        if column in columns and words.intersection(hints.split())
    ]


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _subject(name: str) -> str:
    """Return the name's words without its fillers, sorted and run together."""
    words = re.findall(r"[a-z0-9]+", name.lower().replace("parallelism", "parallel"))
    meaningful = sorted(word for word in words if word not in FILLER_WORDS)
    return "".join(meaningful or words)
