"""A result that is a table gives a DataFrame, and shows itself in a notebook."""


class Tabular:
    """This is the base of such results."""
