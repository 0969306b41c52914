"""Decide a script's tests, such as [ "$SIZE" = 7B ], where its variables are enough for that."""

import operator
from fnmatch import fnmatchcase

from tree_sitter import Node

from autotune.inputs.shell.expansion import Scope, source_of
from autotune.inputs.shell.unresolved import as_the_shell_sees

Truth = bool | None
"""None means that only a run could tell."""

COMPARISONS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}


def negated(truth: Truth) -> Truth:
    """Return the opposite, if that is known."""
    return None if truth is None else not truth


def combined(left: Truth, sign: str, right: Truth) -> Truth:
    """Return the truth of `left && right` or of `left || right`."""
    decisive = sign == "||"
    if decisive in (left, right):
        return decisive
    return None if None in (left, right) else not decisive


def decide(node: Node, scope: Scope) -> Truth:
    """Return the truth of a test, or of an expression in one. No file is looked at."""
    parts = node.children
    if node.type in ("test_command", "parenthesized_expression"):
        return decide(parts[1], scope) if len(parts) == 3 else None
    if node.type == "unary_expression":
        sign = source_of(parts[0])
        if sign in ("!", "-z"):
            return negated(decide(parts[1], scope))
        return decide(parts[1], scope) if sign == "-n" else None
    if node.type == "binary_expression":
        return _compare(parts[0], source_of(parts[1]), parts[2], scope) if len(parts) == 3 else None
    text = as_the_shell_sees(scope.text(node))
    return None if text is None else bool(text)


def matches(word: Node, pattern: Node, scope: Scope) -> Truth:
    """Return whether a word matches a pattern, as in a `case`."""
    text, wanted = (as_the_shell_sees(scope.text(node)) for node in (word, pattern))
    if wanted == "*":
        return True
    return None if text is None or wanted is None else fnmatchcase(text, wanted)


def _compare(left: Node, sign: str, right: Node, scope: Scope) -> Truth:
    if sign in ("&&", "||"):
        return combined(decide(left, scope), sign, decide(right, scope))
    if any(node.type.endswith("ary_expression") for node in (left, right)):
        return None
    if sign in ("=", "=="):
        return matches(left, right, scope)
    if sign == "!=":
        return negated(matches(left, right, scope))
    try:
        return bool(COMPARISONS[sign](int(scope.text(left)), int(scope.text(right))))
    except (KeyError, ValueError):
        return None
