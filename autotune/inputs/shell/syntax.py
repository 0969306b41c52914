"""Parse a script with tree-sitter, once what its grammar would misread has been mended."""

import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

# Published examples leave blanks to fill in, as in DATA=<Specify path>, which Bash cannot parse.
BLANK_TO_FILL_IN = re.compile(r"^([ \t]*(?:export )?(\w+))=<[^<>\n]*>\S*", re.MULTILINE)
LINE_END = re.compile(rb"[ \t]*(#[^\n]*)?\n")


def syntax_tree(text: str) -> Node:
    """Return the root of a script's tree. What cannot be parsed is in nodes of the type ERROR."""
    text = BLANK_TO_FILL_IN.sub(r"\1=${\2}", text.replace("\r\n", "\n"))
    parser, source = Parser(Language(tree_sitter_bash.language())), f"{text}\n".encode()
    root = parser.parse(source).root_node
    while (end := next(_ends_of_joined_lines(root, source), None)) is not None:
        source = source[:end] + b";" + source[end:]
        root = parser.parse(source).root_node
    return root


def _ends_of_joined_lines(node: Node, source: bytes) -> Iterator[int]:
    """Yield where a line such as `A=1 B=2` ends, which the grammar joins to the next statement."""
    for child in node.children:
        is_joined = node.type in ("command", "variable_assignments") and child.next_sibling
        ends_a_line = child.type == "variable_assignment" and LINE_END.match(source, child.end_byte)
        if is_joined and ends_a_line:
            yield child.end_byte
        yield from _ends_of_joined_lines(child, source)
