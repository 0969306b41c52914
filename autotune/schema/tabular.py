"""A result that is a table gives a DataFrame, and shows itself in a notebook.

To make a result one, subclass `Tabular`, and register the three functions below for it in
autotune/display/notebook/. They are not methods, since they need the words of that higher layer.
"""

from functools import singledispatch
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
"""A row holds plain values by their columns' names. A figure's name has its unit."""


@singledispatch
def rows_of(result: object) -> list[Row]:
    """Return the rows of the result's DataFrame."""
    raise NotImplementedError(f"No rows are registered for {type(result).__name__}.")


@singledispatch
def summary_of(result: object) -> str:
    """Return the result in one line."""
    return "see its to_json()"


@singledispatch
def html_of(result: object) -> str | None:
    """Return the result as escaped HTML, or None for a notebook to show its summary."""
    return None


class Tabular:
    """This is the base of such results."""

    def __init_subclass__(cls) -> None:
        """Keep `dataclass` from writing a repr of every field, which would be pages long."""
        cls.__repr__ = Tabular.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        """Return the result's type and its summary."""
        return f"<{type(self).__name__}: {summary_of(self)}>"

    def _repr_html_(self) -> str | None:
        return html_of(self)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the result as a pandas DataFrame."""
        import pandas as pd  # here, so that no command waits for its import

        return pd.DataFrame(rows_of(self))
