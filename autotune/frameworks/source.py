"""These helpers write the Python source of a framework's config."""

from textwrap import indent

LONGEST_ONE_LINE_ARGUMENTS = 70  # characters


class Code(str):
    """This argument is Python source, so it is written without quotes."""

    def __repr__(self) -> str:
        return str(self)


def call(name: str, /, *positional: Code, **arguments: object) -> Code:
    """Return the source of a call, without the arguments that are None."""
    words = [*positional]
    words += [Code(f"{key}={value!r}") for key, value in arguments.items() if value is not None]
    one_line = ", ".join(words)
    if len(one_line) <= LONGEST_ONE_LINE_ARGUMENTS and "\n" not in one_line:
        return Code(f"{name}({one_line})")
    lines = "".join(f"{word},\n" for word in words)
    return Code(f"{name}(\n{indent(lines, '    ')})")


def nested(source: str, depth: int = 1) -> str:
    """Return source that continues a line in a block of this depth."""
    return indent(source, "    " * depth).lstrip()
