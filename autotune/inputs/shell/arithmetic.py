"""Work out the shell's integer arithmetic, which Python's parser can read."""

import ast
import operator
from collections.abc import Callable

LARGEST = 2**63
BINARY_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: _quotient(left, right),
    ast.Mod: lambda left, right: left - right * _quotient(left, right),
    ast.Pow: lambda left, right: int(left ** min(right, 64)),
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(expression: str, value_of: Callable[[str], str]) -> int | None:
    """Return the value of an expression, or None if it cannot be worked out."""
    try:
        return _value(ast.parse(" ".join(expression.split()), mode="eval").body, value_of)
    except (SyntaxError, ValueError, KeyError, ArithmeticError):
        return None


def _value(node: ast.expr, value_of: Callable[[str], str]) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return int(value_of(name))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, value_of)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            apply = BINARY_OPERATORS[type(sign)]
            result = int(apply(_value(left, value_of), _value(right, value_of)))
            if abs(result) < LARGEST:
                return result
    raise ValueError("This is not integer arithmetic.")


def _quotient(left: int, right: int) -> int:
    """Divide as the shell does, which rounds towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
