"""Expand a script's words as Bash does: quotes, variables, arrays, defaults and arithmetic."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from autotune.inputs.shell.arithmetic import calculate
from autotune.inputs.shell.unresolved import as_the_shell_sees, is_unresolved, unknown, unset

EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "command_substitution")
QUOTES = ("string", "raw_string")
ARGUMENTS = "@"  # the name under which the positional parameters are kept


class Piece(NamedTuple):
    """This is a part of a word. Unless it was quoted, it is split at whitespace."""

    text: str
    is_quoted: bool


BETWEEN_ITEMS = Piece(" ", is_quoted=False)


def source_of(node: Node) -> str:
    """Return the node's source code."""
    return (node.text or b"").decode()


@dataclass
class Scope:
    """A scope holds a script's variables. Each is a list, of one item unless it is an array."""

    variables: dict[str, list[str]] = field(default_factory=dict)

    def value_of(self, name: str) -> str:
        """Return a variable's value, or an array's first item."""
        return (self.variables.get(name) or [unset(name)])[0]

    def text(self, node: Node) -> str:
        """Return what a node expands to where nothing is split, as in an assignment."""
        return "".join(piece.text for piece in self._pieces(node, is_quoted=False))

    def words(self, nodes: Sequence[Node]) -> list[str]:
        """Return the words that the nodes expand to, as in a command or an array."""
        words: list[str] = []
        for node in nodes:
            is_in_word = False
            for piece in self._pieces(node, is_quoted=False):
                parts = [piece.text] if piece.is_quoted else re.split(r"[ \t\n]+", piece.text)
                for index, part in enumerate(parts):
                    is_in_word = is_in_word and index == 0
                    if is_in_word:
                        words[-1] += part
                    elif part or piece.is_quoted:
                        words.append(part)
                        is_in_word = True
        return words

    def number(self, node: Node) -> int | None:
        """Return the value of $((...)) or ((...)), or None if it cannot be worked out."""
        return calculate(
            "".join(piece.text for piece in self._inside(node, 1, True)), self.value_of
        )

    def _pieces(self, node: Node, is_quoted: bool) -> Iterator[Piece]:
        source = source_of(node)
        match node.type:
            case "raw_string":
                yield Piece(source if is_quoted else source[1:-1], True)
            case "string":
                yield from self._inside(node, 1, True) if source != '""' else [Piece("", True)]
            case "simple_expansion" | "expansion":
                yield from self._parameter(node, is_quoted)
            case "arithmetic_expansion":
                number = self.number(node)
                yield Piece(unknown(source) if number is None else str(number), is_quoted)
            case "command_substitution":
                yield Piece(self._output(node), is_quoted)
            case "concatenation" | "command_name":
                for child in node.children:
                    yield from self._pieces(child, is_quoted)
            case _:
                if source.startswith("~/"):
                    source = self.value_of("HOME") + source[1:]
                yield _literal(source, is_quoted)

    def _inside(self, node: Node, first: int, is_quoted: bool) -> Iterator[Piece]:
        """Yield the pieces from the child `first` up to the closing quote or bracket.

        The tree leaves out some whitespace, so the text between expansions is the source's.
        """
        content, offset = node.text or b"", node.start_byte
        start = node.children[first - 1].end_byte
        for child in _expansions_in(node.children[first:-1]):
            if start < child.start_byte:
                gap = content[start - offset : child.start_byte - offset]
                yield _literal(gap.decode(), is_quoted)
            # The tree counts whitespace before an expansion in a string as a part of it.
            source = source_of(child)
            if indent := source[: len(source) - len(source.lstrip())]:
                yield Piece(indent, is_quoted)
            yield from self._pieces(child, is_quoted)
            start = child.end_byte
        end = node.end_byte - len(node.children[-1].type)
        if start < end:
            yield _literal(content[start - offset : end - offset].decode(), is_quoted)

    def path_to(self, word: str) -> str:
        """Return the absolute path that a word names in the script's present folder."""
        return os.path.normpath(Path(self.value_of("PWD"), word))

    def _output(self, node: Node) -> str:
        """Return what $(...) prints. That is known for echo, expr and commands that give paths."""
        commands = [self.words(_without_variables(command)) for command in _plain_commands(node)]
        is_known = not any(is_unresolved(word) for words in commands for word in words)
        match commands:
            case [["echo", *words]]:
                return " ".join(words)
            case [["expr", *words]]:
                number = calculate(" ".join(words), self.value_of)
                if number is not None:
                    return str(number)
            case [["dirname", *_, path]] if is_known:
                return str(Path(path).parent)
            case [["realpath" | "readlink", *_, path]] | [["cd", *_, path], ["pwd", *_]] if (
                is_known
            ):
                return self.path_to(path)
            case [["pwd", *_]]:
                return self.value_of("PWD")
        return unknown(source_of(node))

    def _parameter(self, node: Node, is_quoted: bool) -> Iterator[Piece]:
        parts = node.children[1:-1] if node.type == "expansion" else node.children[1:]
        if [part.type for part in parts] == ["#", "subscript"]:
            yield Piece(str(len(self._items(parts[1]))), is_quoted)
            return
        if not parts or not parts[0].is_named:
            yield Piece(unknown(source_of(node)), is_quoted)
            return
        items = self._items(parts[0])
        operator = parts[1].type if len(parts) > 1 else ""
        if operator.lstrip(":") in ("-", "=", "+"):
            yield from self._with_default(node, items, operator, is_quoted)
            return
        if operator.lstrip(":") != "?" and operator:
            operand = "".join(piece.text for piece in self._inside(node, 3, True))
            is_array = source_of(parts[0]).endswith(("@", "@]"))
            changed = _changed(items, operator, operand, source_of(parts[0]), is_array)
            items = [unknown(source_of(node))] if changed is None else changed
        if source_of(parts[0]).endswith(("*", "*]")):
            items = [" ".join(items)]
        yield from _spaced(items, is_quoted)

    def _with_default(
        self, node: Node, items: list[str], operator: str, is_quoted: bool
    ) -> Iterator[Piece]:
        """Yield ${NAME:-word}, or one of its forms with = or +, with or without the colon."""
        name, value = source_of(node.children[1]), "".join(items)
        is_missing = as_the_shell_sees(value) == ""
        if not operator.startswith(":"):
            is_missing = value == unset(name)
        if is_missing == operator.endswith("+"):
            yield from _spaced([""] if is_missing else items, is_quoted)
            return
        pieces = list(self._inside(node, 3, is_quoted)) or [Piece("", is_quoted)]
        if operator.endswith("="):
            self.variables[name] = ["".join(piece.text for piece in pieces)]
        yield from pieces

    def _items(self, node: Node) -> list[str]:
        """Return the values that a name stands for, such as NAME, 1, @, NAME[@] or NAME[0]."""
        name, arguments = source_of(node), self.variables.get(ARGUMENTS, [])
        if node.type == "subscript":
            array, _, index = name.removesuffix("]").partition("[")
            items = self.variables.get(array, [unset(array)])
            if index in ("@", "*"):
                return items
            number = calculate(self.text(node.children[2]), self.value_of)
            if number is None or not -len(items) <= number < len(items):
                return [unknown(f"${{{name}}}")]
            return [items[number]]
        if name in ("@", "*"):
            return arguments
        if name == "#":
            return [str(len(arguments))]
        if name.isdecimal() and 0 < int(name) <= len(arguments):
            return [arguments[int(name) - 1]]
        return [self.value_of(name)]


def _plain_commands(node: Node) -> list[Node]:
    """Return the commands in a node, if all it does is to run them in turn. Otherwise, none."""
    if node.type == "command":
        return [node]
    if node.type == "redirected_statement":
        return _plain_commands(node.named_children[0])
    if node.type not in ("command_substitution", "list"):
        return []
    parts = [_plain_commands(child) for child in node.named_children]
    return list(chain.from_iterable(parts)) if all(parts) else []


def _without_variables(command: Node) -> list[Node]:
    """Return a command's words without the assignments before it, as in `CDPATH= cd`."""
    return [child for child in command.children if child.type != "variable_assignment"]


def _expansions_in(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.type in (*EXPANSIONS, *QUOTES):
            yield node
        else:
            yield from _expansions_in(node.children)


def _literal(source: str, is_quoted: bool) -> Piece:
    """Return plain text without its continuation lines and its escapes."""
    source = source.replace("\\\n", "")
    text = re.sub(r'\\([$`"\\])' if is_quoted else r"\\(.)", r"\1", source)
    return Piece(text, is_quoted or text != source)


def _spaced(items: Sequence[str], is_quoted: bool) -> Iterator[Piece]:
    for index, item in enumerate(items):
        if index:
            yield BETWEEN_ITEMS
        yield Piece(item, is_quoted)


def _changed(
    items: list[str], operator: str, operand: str, name: str, is_array: bool
) -> list[str] | None:
    """Return the items after a slice or a trim, or None if that cannot be worked out."""
    if operator == ":" and is_array and operand.strip().isdecimal():
        return items[max(0, int(operand) - (name == ARGUMENTS)) :]  # arguments count from 1
    if operator in ("#", "##", "%", "%%") and not any(map(is_unresolved, (*items, operand))):
        return [_trimmed(item, operator, operand) for item in items]
    return None


def _trimmed(text: str, operator: str, pattern: str) -> str:
    """Return the text without its shortest or longest start (#, ##) or end (%, %%) that matches."""
    lengths = range(len(text) + 1)
    for length in lengths if len(operator) == 1 else reversed(lengths):
        cut = length if "#" in operator else len(text) - length
        removed, rest = (text[:cut], text[cut:]) if "#" in operator else (text[cut:], text[:cut])
        if fnmatchcase(removed, pattern):
            return rest
    return text
