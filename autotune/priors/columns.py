"""Many recipes at once: one array for each field, and sums of named arrays."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import compress
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, Choice, Extra, Recipe

Column: TypeAlias = Any
"""An array with one element for each recipe, or one NumPy scalar that holds for them all."""

Indices = NDArray[np.intp]


def when(condition: Column, figure: Column) -> Column:
    """Return the figure for the recipes that meet the condition, and 0 for the others."""
    if np.ndim(condition) == 0:
        return figure if condition else 0.0
    # On arrays this is quicker than numpy.where.
    return figure * condition


def take(column: Column, rows: Indices) -> Column:
    """Return these rows of a column. A scalar stays one."""
    return column.take(rows) if np.ndim(column) else column


def as_float(column: Column) -> float:
    """Return the figure in a column of a single recipe."""
    return float(np.squeeze(column))


class Grid:
    """A table of choices.

    Each field is stored as its distinct values, with a code for each row that picks one of them.
    A field with a single value has no codes.
    """

    def __init__(
        self, count: int, values: Mapping[str, Sequence[Choice]], codes: Mapping[str, NDArray[Any]]
    ) -> None:
        self._count = count
        self._values = values
        self._codes = codes

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, Choice]]) -> Self:
        """Return the grid of these rows, which must all have the same fields."""
        grid = cls(len(rows), {}, {})
        for field in rows[0]:
            grid = grid.with_field(field, [row[field] for row in rows], np.arange(len(rows)))
        return grid

    @classmethod
    def joined(cls, parts: Sequence["Grid"]) -> Self:
        """Return the rows of one grid after those of another. They must have the same fields."""
        values = {}
        codes = {}
        for field in parts[0].fields:
            options = [value for part in parts for value in part._values[field]]
            code_of = {value: code for code, value in enumerate(dict.fromkeys(options))}
            values[field] = tuple(code_of)
            if len(code_of) > 1:
                codes[field] = np.concatenate([part._recoded(field, code_of) for part in parts])
        return cls(sum(map(len, parts)), values, codes)

    def _recoded(self, field: str, code_of: Mapping[Choice, int]) -> NDArray[Any]:
        """Return each row's code for its value of the field, by another numbering."""
        code_type = np.min_scalar_type(len(code_of))
        codes = self.map(field, lambda value: code_type.type(code_of[value]))
        return np.broadcast_to(codes, self._count)

    def __len__(self) -> int:
        return self._count

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of its fields."""
        return tuple(self._values)

    @property
    def extra_fields(self) -> list[str]:
        """The names of the fields that are switches of the user's own script."""
        return [field for field in self._values if field.startswith(EXTRA_PREFIX)]

    def rows_with(self, values: Mapping[str, Choice]) -> Indices:
        """Return the rows that have all of these values."""
        matches = np.full(self._count, values.keys() <= self._values.keys())
        for field in values.keys() & self._values.keys():
            matches &= self.have(field, values[field])
        return np.flatnonzero(matches)

    def row(self, row: int, fields: Sequence[str]) -> dict[str, Any]:
        """Return one row's values of these fields."""
        return {
            field: self._values[field][self._codes[field][row] if field in self._codes else 0]
            for field in fields
        }

    def with_field(self, field: str, options: Sequence[Choice], picks: Indices) -> Self:
        """Return the grid with a field in which each row has the option that `picks` names."""
        code_of = {value: code for code, value in enumerate(dict.fromkeys(options))}
        codes = {name: column for name, column in self._codes.items() if name != field}
        if len(code_of) > 1:
            code_type = np.min_scalar_type(len(code_of))
            codes[field] = np.array([code_of[value] for value in options], code_type)[picks]
        return type(self)(self._count, {**self._values, field: tuple(code_of)}, codes)

    def with_values(self, values: Mapping[str, Choice]) -> Self:
        """Return the grid with these values in every row."""
        codes = {name: column for name, column in self._codes.items() if name not in values}
        options = {field: (value,) for field, value in values.items()}
        return type(self)(self._count, {**self._values, **options}, codes)

    def with_only(self, fields: Sequence[str]) -> Self:
        """Return the grid without its other fields."""
        codes = {field: self._codes[field] for field in fields if field in self._codes}
        return type(self)(self._count, {field: self._values[field] for field in fields}, codes)

    def with_fields_of(self, other: "Grid") -> Self:
        """Return the grid with each row's values in another of as many rows, for all its fields."""
        codes = {name: column for name, column in self._codes.items() if name not in other._values}
        return type(self)(self._count, {**self._values, **other._values}, {**codes, **other._codes})

    def branched(
        self, field: str, values_by_group: Sequence[Sequence[Choice]], group_of_row: Indices
    ) -> tuple[Self, Indices, Indices]:
        """Return a child of each row for each value that its group has for the field.

        With the grid come each child's parent, and the place of its value among its group's.
        """
        counts = np.array([len(values) for values in values_by_group])
        children = counts[group_of_row]
        parents = np.repeat(np.arange(len(self)), children)
        places = np.arange(len(parents)) - (np.cumsum(children) - children)[parents]
        first_value = (np.cumsum(counts) - counts)[group_of_row]
        all_values = [value for values in values_by_group for value in values]
        grid = self.take(parents).with_field(field, all_values, first_value[parents] + places)
        return grid, parents, places

    def take(self, rows: Indices) -> Self:
        """Return a grid of these rows."""
        codes = {field: column[rows] for field, column in self._codes.items()}
        return type(self)(len(rows), self._values, codes)

    def without_unused_values(self) -> Self:
        """Return the same rows, without the values that `take` has left in no row."""
        grid = self
        for field, codes in self._codes.items():
            is_used = np.bincount(codes, minlength=len(self._values[field])) > 0
            if not is_used.all():
                used = list(compress(self._values[field], is_used))
                grid = grid.with_field(field, used, (np.cumsum(is_used) - 1)[codes])
        return grid

    def map(self, field: str, convert: Callable[[Any], Any]) -> Column:
        """Return each row's value, converted.

        `convert` also sees values that are in no row, unless `without_unused_values` came first.
        """
        converted = np.array([convert(value) for value in self._values[field]])
        return converted.take(self._codes[field], axis=0) if field in self._codes else converted[0]

    def number(self, field: str) -> Column:
        """Return each row's value as a number. Null counts as 0."""
        return self.map(field, lambda value: float(value or 0))

    def have(self, field: str, *values: Choice) -> Column:
        """Return whether each row has one of these values."""
        return self.map(field, lambda value: value in values)

    def values_of(self, field: str) -> set[Choice]:
        """Return the values that occur in some row."""
        used_codes = np.flatnonzero(np.bincount(self._codes.get(field, [0])))
        return {self._values[field][code] for code in used_codes.tolist()}

    def distinct(self, fields: Sequence[str]) -> tuple[Indices, Indices]:
        """Return one row for each mix of these fields that occurs, and the mix of every row."""
        key = np.zeros(self._count, np.int64)
        keys = 1
        for field in fields:
            if field not in self._codes:
                continue
            size = len(self._values[field])
            if keys * size > np.iinfo(np.int64).max:  # so number the mixes that occur anew
                used, key = np.unique(key, return_inverse=True)
                keys = len(used)
            key = key * size + self._codes[field]
            keys *= size
        _, rows, mixes = np.unique(key, return_index=True, return_inverse=True)
        return rows, mixes


class Recipes(Grid):
    """A grid whose rows are recipes."""

    @classmethod
    def of(cls, recipes: Sequence[Recipe]) -> Self:
        """Return the grid of these recipes."""
        return cls.of_rows([recipe.values for recipe in recipes])

    def times(self, extras: Sequence[Extra]) -> Self:
        """Return all the recipes with the first mix of switches, then with the next, and so on."""
        if not any(extras):
            return self
        grid = self.take(np.tile(np.arange(len(self)), len(extras)))
        picks = np.arange(len(extras)).repeat(len(self))
        for name, _ in extras[0]:
            options = [dict(extra)[name] for extra in extras]
            grid = grid.with_field(EXTRA_PREFIX + name, options, picks)
        return grid

    def __getitem__(self, row: int) -> Recipe:
        return Recipe.of(self.row(row, (*RECIPE_FIELDS, *self.extra_fields)))

    def __iter__(self) -> Iterator[Recipe]:
        return (self[row] for row in range(self._count))


class Tally(dict[str, Column]):
    """Seconds or bytes by category."""

    @property
    def total(self) -> Column:
        """The sum of all categories."""
        return reduce(operator.add, self.values())

    def total_of(self, *categories: str) -> Column:
        """Return the sum of these categories. One that is missing counts as 0."""
        return sum(self.get(category, 0) for category in categories)

    def __add__(self, other: Mapping[str, Column]) -> "Tally":
        total = Tally(self)
        for category, part in other.items():
            total[category] = total[category] + part if category in total else part
        return total

    def __mul__(self, factor: Column) -> "Tally":
        return Tally({category: part * factor for category, part in self.items()})

    def at_least(self, other: Mapping[str, Column]) -> "Tally":
        """Return the larger of the two figures in each category."""
        return Tally(
            {name: np.maximum(self.get(name, 0), other.get(name, 0)) for name in {**self, **other}}
        )

    def when(self, condition: Column) -> "Tally":
        """Return these figures for the recipes that meet the condition, and 0 for the others."""
        return Tally({category: when(condition, part) for category, part in self.items()})

    def take(self, rows: Indices) -> "Tally":
        """Return these rows of every category."""
        return Tally({category: take(part, rows) for category, part in self.items()})
