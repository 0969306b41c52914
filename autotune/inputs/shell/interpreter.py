"""Follow a script's syntax tree, and list the commands that it would run. Nothing is run."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path

from tree_sitter import Node

from autotune.inputs.files import exists, read_text
from autotune.inputs.shell.conditions import Truth, combined, decide, matches, negated
from autotune.inputs.shell.expansion import ARGUMENTS, Scope, source_of
from autotune.inputs.shell.syntax import syntax_tree
from autotune.inputs.shell.unresolved import is_unresolved, unknown
from autotune.schema.errors import BadInput

SHELLS = ("bash", "sh", "zsh")
SILENT_COMMANDS = (":", "true", "echo", "printf")
MOST_STATEMENTS = 100_000
LONGEST_VALUE = 2**20  # characters


@dataclass(frozen=True)
class ShellCommand:
    """This is one command that a script would run."""

    words: tuple[str, ...]
    environment: dict[str, str]
    """The variables that the script exports to it."""
    folder: str
    """The absolute path of the folder that it would run in."""


def commands_in(
    path: Path, arguments: Sequence[str] = (), environment: Mapping[str, str] | None = None
) -> list[ShellCommand]:
    """Return the commands that a script would run with these arguments and added variables.

    Where a condition cannot be decided, the commands of every branch are listed. So is a `cd` or a
    `source` that cannot be followed.
    """
    variables = {name: [value] for name, value in {**os.environ, **(environment or {})}.items()}
    variables |= {"0": [str(path)], "BASH_SOURCE": [str(path)], "PWD": [str(Path.cwd())]}
    interpreter = _Interpreter(path, Scope(variables | {ARGUMENTS: [*arguments]}))
    try:
        interpreter.follow_text(read_text(path))
    except RecursionError as error:
        raise BadInput(f"{path} nests or calls itself too deeply to be read.") from error
    return interpreter.commands


@dataclass
class _Interpreter:
    path: Path
    scope: Scope
    commands: list[ShellCommand] = field(default_factory=list)
    exported: set[str] = field(default_factory=set)
    functions: dict[str, Node] = field(default_factory=dict)
    statements: int = 0

    def follow_text(self, text: str) -> Truth:
        return self._follow(syntax_tree(text))

    def _follow_all(self, nodes: Sequence[Node]) -> Truth:
        truth = None
        for node in nodes:
            if node.is_named and node.type != "comment":
                truth = self._follow(node)
        return truth

    def _follow(self, node: Node) -> Truth:
        """Follow one statement, and return whether it would succeed."""
        self.statements += 1
        if self.statements > MOST_STATEMENTS:
            raise BadInput(f"{self.path} has over {MOST_STATEMENTS:,} statements to follow.")
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                for name in node.named_children:
                    self.scope.variables.pop(source_of(name), None)
            case "function_definition":
                self.functions[source_of(node.named_children[0])] = node.named_children[-1]
            case "command":
                return self._command(node)
            case "test_command":
                return decide(node, self.scope)
            case "negated_command":
                return negated(self._follow_all(node.children))
            case "list":
                return self._list(node)
            case "compound_statement" if node.children[0].type == "((":
                number = self.scope.number(node)
                return None if number is None else number != 0
            case "subshell":
                return self._in_a_subshell(partial(self._follow_all, node.children))
            case "if_statement":
                self._if(node.children)
            case "case_statement":
                self._case(node.named_children[0], node.named_children[1:])
            case "for_statement":
                self._for(node)
            case "while_statement" | "c_style_for_statement":
                self._branch(None, partial(self._follow, node.named_children[-1]))
            case _:
                return self._follow_all(node.children)
        return None

    def _assign(self, node: Node) -> None:
        target, sign, *value = node.children
        name = source_of(target).partition("[")[0]
        old = self.scope.variables.get(name, []) if sign.type == "+=" else []
        if target.type == "subscript":
            items = [*self.scope.variables.get(name, []), unknown(source_of(node))]
        elif value and value[0].type == "array":
            nodes = [item for item in value[0].named_children if item.type != "comment"]
            items = [*old, *self.scope.words(nodes)]
        else:
            items = ["".join([*old[:1], *map(self.scope.text, value)]), *old[1:]]
        if sum(map(len, items)) > LONGEST_VALUE:
            raise BadInput(f"In {self.path}, {name} grows to over {LONGEST_VALUE:,} characters.")
        self.scope.variables[name] = items

    def _declare(self, node: Node) -> None:
        self._follow_all(node.children)
        if node.children[0].type == "export":
            self.exported |= {source_of(child).partition("=")[0] for child in node.named_children}

    def _command(self, node: Node) -> Truth:
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        others = [child for child in node.named_children if child not in assignments]
        words = self.scope.words([child for child in others if "redirect" not in child.type])
        names = sorted(self.exported & self.scope.variables.keys())
        environment = {name: self.scope.value_of(name) for name in names}
        for assignment in assignments:
            name, _, *value = assignment.children
            environment[source_of(name)] = "".join(map(self.scope.text, value))
        return self._call(words, environment)

    def _call(self, words: list[str], environment: dict[str, str]) -> Truth:
        variables = self.scope.variables
        match words:
            case []:
                return True
            case [name, *_] if name in SILENT_COMMANDS:
                return True
            case ["false"]:
                return False
            case ["exec" | "time" | "nohup", *rest]:
                return self._call(rest, environment)
            case ["eval", *rest]:
                return self.follow_text(" ".join(rest))
            case ["source" | ".", path, *_] if os.path.isfile(self.scope.path_to(path)):  # noqa: PTH113
                return self._source(path)
            case ["cd", *_, path] if not is_unresolved(path) and self._change_folder(path):
                return True
            case ["shift", *count] if "".join(count or "1").isdecimal():
                variables[ARGUMENTS] = variables[ARGUMENTS][int("".join(count or "1")) :]
            case ["set", "--", *arguments]:
                variables[ARGUMENTS] = arguments
            case [name, *arguments] if name in self.functions:
                outer_arguments, variables[ARGUMENTS] = variables[ARGUMENTS], arguments
                self._follow(self.functions[name])
                self.scope.variables[ARGUMENTS] = outer_arguments
            case [*_, shell, "-c", text] if Path(shell).name in SHELLS:
                return self._in_a_subshell(partial(self.follow_text, text))
            case _:
                folder = self.scope.value_of("PWD")
                self.commands.append(ShellCommand(tuple(words), environment, folder))
        return None

    def _change_folder(self, path: str) -> bool:
        """Go to a folder, even one that the script has yet to make. Return whether it is there."""
        scope = self.scope
        folder = scope.value_of("OLDPWD") if path == "-" else scope.path_to(path)
        scope.variables["OLDPWD"] = [scope.value_of("PWD")]
        scope.variables["PWD"] = [folder]
        return exists(Path(folder))

    def _in_a_subshell(self, follow: Callable[[], Truth]) -> Truth:
        outer_variables = dict(self.scope.variables)
        truth = follow()
        self.scope.variables = outer_variables
        return truth

    def _source(self, path: str) -> Truth:
        outer_path = self.scope.value_of("BASH_SOURCE")
        self.scope.variables["BASH_SOURCE"] = [path]
        truth = self.follow_text(read_text(Path(self.scope.path_to(path))))
        self.scope.variables["BASH_SOURCE"] = [outer_path]
        return truth

    def _list(self, node: Node) -> Truth:
        left, right = node.named_children[0], node.named_children[-1]
        sign = "&&" if any(child.type == "&&" for child in node.children) else "||"
        truth = self._follow(left)
        goes_on = truth if sign == "&&" else negated(truth)
        return combined(truth, sign, self._branch(goes_on, partial(self._follow, right)))

    def _if(self, parts: Sequence[Node]) -> None:
        """Follow the parts of an `if` or `elif`, with the clauses that come after it."""
        kinds = [part.type for part in parts]
        body_start = kinds.index("then") if "then" in kinds else 0
        clauses = [part for part in parts if part.type in ("elif_clause", "else_clause")]
        body = [part for part in parts[body_start:] if part not in clauses]
        truth = self._follow_all(parts[:body_start]) if body_start else True
        others = partial(self._if, [*clauses[0].children, *clauses[1:]]) if clauses else None
        self._branch(truth, partial(self._follow_all, body), others)

    def _case(self, word: Node, items: Sequence[Node]) -> None:
        items = [item for item in items if item.type == "case_item"]
        if not items:
            return
        patterns = items[0].children_by_field_name("value")
        truth: Truth = False
        for pattern in patterns:
            truth = combined(truth, "||", matches(word, pattern, self.scope))
        body = [child for child in items[0].children if child not in patterns]
        self._branch(truth, partial(self._follow_all, body), partial(self._case, word, items[1:]))

    def _for(self, node: Node) -> None:
        name, *values, body = node.named_children
        for word in self.scope.words(values) if values else self.scope.variables[ARGUMENTS]:
            self.scope.variables[source_of(name)] = [word]
            self._branch(None if is_unresolved(word) else True, partial(self._follow, body))

    def _branch(
        self, truth: Truth, then: Callable[[], Truth], otherwise: Callable[[], None] | None = None
    ) -> Truth:
        """Follow the branch that is taken, or else both. What they disagree on is then unknown."""
        before = dict(self.scope.variables)
        result = then() if truth is not False else None
        taken = self.scope.variables
        if truth is None:
            self.scope.variables = before
        if otherwise and not truth:
            otherwise()
        if truth is None:
            other = self.scope.variables
            self.scope.variables = {
                name: _agreed(name, taken.get(name, []), other.get(name, []))
                for name in taken.keys() | other.keys()
            }
        return result


def _agreed(name: str, first: list[str], second: list[str]) -> list[str]:
    """Return the words with which both values of a variable start, and a marker after them."""
    if first == second:
        return first
    is_text = len(first) == len(second) == 1
    values = [first[0].split(), second[0].split()] if is_text else [first, second]
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(*values, strict=False))
    common = [*(word for word, _ in pairs), unknown(f"${name}")]
    return [" ".join(common)] if is_text else common
