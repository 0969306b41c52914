"""Read a table of prices as people paste it from a spreadsheet or from a provider's page."""

import csv
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.inputs.tables.csv_file import (
    HEADER_SEARCH_LINES,
    CsvTable,
    from_text,
    read_lines,
    table_under_header,
)
from autotune.inputs.tables.number_formats import possible_values
from autotune.inputs.tables.price_cells import (
    Units,
    amount_in,
    devices_in,
    distinct_currencies,
    units_in,
    words_in,
)
from autotune.inputs.tables.price_columns import (
    INTERRUPTIBLE,
    NAMING_ROLES,
    Role,
    preference,
    role_of,
)
from autotune.schema.errors import BadInput
from autotune.schema.offers import PricedBy

MOST_ROWS = 100
LONGEST_CELL = 300
HOURS_IN_A_WEEK = 168
# A comma comes last, since it is also a decimal mark.
DELIMITERS = "\t;|,"
COUNT_CELL = re.compile(r"[x×]? ?(\d{1,6})(?:[.,]0)? ?(?:[x×]|gpus?)?", re.IGNORECASE)  # noqa: RUF001
MOST_DEVICES_IN_A_NAME_COLUMN = 1024  # Above this a number is a name, as 4090 is.
FORM_CELL = re.compile(r"(sxm|pcie)\d?", re.IGNORECASE)
MARKDOWN_RULE = re.compile(r"[\s:-]*|```\w*")


@dataclass(frozen=True, kw_only=True)
class PriceRow:
    """This is a row with its price read. What it rents is still as it was written."""

    line: int
    names: tuple[str, ...]
    """The cells that may name the hardware, the most telling first."""
    labels: tuple[str, ...]
    count: str
    vram: str
    form: str
    """SXM or PCIe, if a column says which."""
    price_text: str
    price_per_hour: float | None
    is_period_stated: bool
    """Whether the table says for how long the price pays. Otherwise it is taken to be an hour."""
    priced_by: PricedBy | None
    """What the price pays for, if the table says."""
    is_for_a_node: bool
    """Whether the price is said to be a node's, so that the row must give its devices."""
    currencies: frozenset[str]


def read_price_rows(path: Path) -> tuple[list[PriceRow], list[str]]:
    """Return the rows of a table of prices, and remarks on how it was read."""
    table = _read_table(path)
    roles = [_role_by_content(table, index) for index in range(len(table.header))]
    column, remarks = _price_column(table, roles)
    unused = [name for name, role in zip(table.header, roles, strict=True) if name and not role]
    if unused:
        remarks.append(f"These columns are not used: {', '.join(unused)}")
    header = table.header[column]
    title = _units_in_titles(table.titles)
    if is_in_cents := not {"cent", "cents"}.isdisjoint(words_in(header)) or "¢" in header:
        remarks.append("The prices are in cents, and are divided by 100")
    texts = [amount_in(row[column]) for row in table.rows]

    rows = []
    all_values = possible_values(texts, table.delimiter)
    for cells, line, values in zip(table.rows, table.lines, all_values, strict=True):
        by_role: dict[Role | None, list[str]] = {}
        for role, cell in zip(roles, cells, strict=True):
            if cell:
                by_role.setdefault(role, []).append(cell)
        # What stands nearest to the price counts first.
        around = [cells[column], *by_role.get("unit", []), header]
        units = [*map(units_in, around), title]
        hours = next((unit.hours for unit in units if unit.hours), None)
        priced_by = next((unit.priced_by for unit in units if unit.priced_by), None)
        price = _one_amount(values, hours, f"{path}, line {line}: the price {cells[column]}")
        if price and hours and hours != 1:
            remarks.append(_conversion_remark(hours))
        if price and is_in_cents:
            price /= 100
        if INTERRUPTIBLE.intersection(words_in(" ".join([header, *cells]))):
            remarks.append("A spot price is taken as it is: preemptions are not counted")
        stated = [units_in(cell).currency or cell.upper() for cell in by_role.get("currency", [])]
        currencies = {*(unit.currency for unit in units), *stated}
        rows.append(
            PriceRow(
                line=line,
                names=tuple(cell for role in NAMING_ROLES for cell in by_role.get(role, [])),
                labels=tuple(by_role.get("label", [])),
                count=by_role.get("count", [devices_in(header)])[0],
                vram=by_role.get("vram", [""])[0],
                form=next(filter(FORM_CELL.fullmatch, by_role.get("form", [])), ""),
                price_text=cells[column],
                price_per_hour=price / (hours or 1) if price else None,
                is_period_stated=hours is not None,
                priced_by=priced_by,
                is_for_a_node=priced_by == "row" and "node" in words_in(" ".join(around)),
                currencies=frozenset(distinct_currencies(set(filter(None, currencies)))),
            )
        )
    return rows, list(dict.fromkeys(remarks))


def _units_in_titles(titles: Sequence[str]) -> Units:
    """Return the units in a title such as "All prices are per GPU per month"."""
    phrases = re.findall(r"\bper (?:gpu[ /-](?!per))?\w+", " ".join(titles), re.IGNORECASE)
    return units_in(" ".join(phrases))


def _conversion_remark(hours: float) -> str:
    if hours > 1:
        return f"A price for {hours:g} hours is divided by that, as if you paid by the hour"
    return f"A price for less than an hour is multiplied by {1 / hours:g}"


def _read_table(path: Path) -> CsvTable:
    """Return the rows that hold something, with tidy cells."""
    lines = read_lines(path)
    # Text from a page may have its columns lined up with spaces, or be a list of "H100: $2.49".
    aligned = [re.sub(r" {2,}", "\t", line.strip(" ")) for line in lines[: 10 * MOST_ROWS]]
    listed = [re.sub(r":? (?=[$€£])|: ", "\t", line, count=1) for line in aligned]
    table = (
        _under_a_header(path, lines)
        or _without_a_header(path, lines)
        or _under_a_header(path, aligned)
        or _without_a_header(path, aligned)
        or _without_a_header(path, listed)
    )
    if table is None:
        raise BadInput(
            f"plan.prices={path} has no header with a column of devices and one of prices. Start "
            "it with a line such as `device,price_per_hour`, and then rows such as `H100,2.50`."
        )
    if len(table.rows) > 2 * MOST_ROWS:
        raise _too_many_rows(path, len(table.rows))
    header = [_tidy(cell) for cell in table.header]
    rows_by_line = {}
    for line, row in zip(table.lines, table.rows, strict=True):
        cells = [_tidy(cell) for cell in row]
        if cells != header and not MARKDOWN_RULE.fullmatch("".join(cells)):
            rows_by_line[line] = cells
    if len(rows_by_line) > MOST_ROWS:
        raise _too_many_rows(path, len(rows_by_line))
    if not rows_by_line:
        raise BadInput(f"plan.prices={path} has no rows. Add one for each offer: `H100,2.50`.")
    return replace(table, header=header, rows=list(rows_by_line.values()), lines=list(rows_by_line))


def _too_many_rows(path: Path, rows: int) -> BadInput:
    return BadInput(
        f"plan.prices={path} has {rows:,} rows, and a plan ranks at most {MOST_ROWS}. "
        "Keep the offers that you could rent."
    )


def _under_a_header(path: Path, lines: list[str]) -> CsvTable | None:
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for delimiter in DELIMITERS:
            cells = [cell for cell in _cells(line, delimiter) if not amount_in(cell)]
            roles = {role_of(cell) for cell in cells}
            if "price" in roles and roles & {*NAMING_ROLES, "count"}:
                table = table_under_header(path, lines[index:], delimiter, header_line=index + 1)
                return replace(table, titles=tuple(lines[:index]))
    return None


def _without_a_header(path: Path, lines: list[str]) -> CsvTable | None:
    """Return the table of a file whose first line is already a name and a price."""
    first = next((line for line in lines if line.strip()), "")
    for delimiter in DELIMITERS:
        cells = [cell for cell in _cells(first, delimiter) if cell]
        if len(cells) == 2 and amount_in(cells[1]):
            header = f"device{delimiter}price\n"
            return table_under_header(path, [header, *lines], delimiter, header_line=0)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    start = line[: MOST_ROWS * LONGEST_CELL].strip("\r\n").replace("\r", " ")
    cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
    return [_tidy(cell) for cell in cells]


def _tidy(cell: str) -> str:
    """Return the cell on one line, with nothing that a terminal would take for a command."""
    # A page has trademark signs and no-break spaces, and an Asian keyboard has full-width digits.
    plain = unicodedata.normalize("NFKC", re.sub("[®™]", "", cell[:LONGEST_CELL]))
    words = from_text(plain).split()
    return "".join(filter(str.isprintable, " ".join(words)))


def _role_by_content(table: CsvTable, column: int) -> Role | None:
    """Return the column's role. Under "GPU" or "GPUs" there may be either names or counts."""
    role = role_of(table.header[column])
    cells = [row[column] for row in table.rows if row[column]]
    counts = [int(count[1]) for count in map(COUNT_CELL.fullmatch, cells) if count]
    if role == "device" and len(counts) == len(cells):
        return "count" if max(counts, default=0) <= MOST_DEVICES_IN_A_NAME_COLUMN else role
    if role == "count" and not counts and any(re.search(r"[A-Za-z] ?\d", cell) for cell in cells):
        return "device"
    if role in ("name", "unit") and cells and len(counts) == len(cells):
        # Under "Size", 8x is a count. Under "Name", 8 may be anything.
        is_marked = role == "unit" or not any(cell.isdigit() for cell in cells)
        return "count" if is_marked else role
    if role is None and any(map(FORM_CELL.fullmatch, cells)):
        return "form"
    if role is None and words_in(table.header[column])[:1] == ["memory"]:
        # A table of instances has the host's memory there, and its vCPUs beside it.
        return None if any("cpu" in name.lower() for name in table.header) else "vram"
    return role


def _price_column(table: CsvTable, roles: list[Role | None]) -> tuple[int, list[str]]:
    """Return the column of on-demand prices by the hour, and a remark if there are others."""
    columns = [index for index, role in enumerate(roles) if role == "price"]
    filled = [index for index in columns if any(amount_in(row[index]) for row in table.rows)]
    chosen = min(filled or columns, key=lambda index: preference(table.header[index]))
    unused = ", ".join(f"`{table.header[index]}`" for index in filled if index != chosen)
    if not unused:
        return chosen, []
    return chosen, [
        f"The prices are those under `{table.header[chosen]}`, and not {unused}. "
        "To use another column, keep only that one"
    ]


def _one_amount(values: list[float], hours: float | None, price: str) -> float | None:
    """Return the reading of a price if it is above zero. Raise BadInput if it has two."""
    # Nobody rents a GPU for 1.8 a month, so 1,800 is in thousands.
    if len(values) > 1 and (hours or 1) < HOURS_IN_A_WEEK:
        raise BadInput(
            f"{price} may be {values[0]:g} or {values[1]:g}. "
            "Write it without a thousands separator, or with two or four decimals."
        )
    return values[-1] if values and 0 < values[-1] < math.inf else None
