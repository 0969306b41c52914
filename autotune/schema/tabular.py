"""A result that is a table gives a DataFrame, and shows itself in a notebook.

To make a result one, subclass `Tabular`, and register the three functions below for it in
autotune/display/notebook/.

This is a deliberate exception to the layers. A notebook looks for `_repr_html_` on the result
itself, whose words are in the display layer above. So that layer is imported by name, and only once
a result is shown. That also serves a result that was unpickled in a new process.
"""

from functools import singledispatch
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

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
    raise NotImplementedError(f"No summary is registered for {type(result).__name__}.")


@singledispatch
def html_of(result: object) -> str:
    """Return the result as escaped HTML."""
    raise NotImplementedError(f"No HTML is registered for {type(result).__name__}.")


class Tabular:
    """This is the base of such results."""

    _display_module: ClassVar[str] = "autotune.display.notebook"
    """The module whose import registers this result's functions."""

    def __init_subclass__(cls) -> None:
        """Keep `dataclass` from writing a repr of every field, which would be pages long."""
        cls.__repr__ = Tabular.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        """Return the result's type and its summary."""
        import_module(self._display_module)
        return f"<{type(self).__name__}: {summary_of(self)}>"

    def _repr_html_(self) -> str:
        import_module(self._display_module)
        return html_of(self)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return the result as a pandas DataFrame."""
        import pandas as pd  # here, so that no command waits for its import

        import_module(self._display_module)
        return pd.DataFrame(rows_of(self))
