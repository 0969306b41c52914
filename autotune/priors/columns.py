"""Many recipes at once: one array a field, and sums of named arrays."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import compress
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, Choice, Extra, Recipe

Column: TypeAlias = Any
"""An array with one element a recipe, or one NumPy scalar that holds for them all."""

Indices = NDArray[np.intp]


class Grid:
    """Each field is stored as its distinct values, and for each row the index of one. A constant has no indices."""

    def __init__(
        self, count: int, values: Mapping[str, Sequence[Choice]], codes: Mapping[str, NDArray[Any]]
    ) -> None:
        self._count, self._values, self._codes = count, values, codes

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, Choice]]) -> Self:
        grid = cls(len(rows), {}, {})
        for field in rows[0]:
            grid = grid.with_field(field, [row[field] for row in rows], np.arange(len(rows)))
        return grid

    @classmethod
    def joined(cls, parts: Sequence["Grid"]) -> Self:
        """One after the other. They must have the same fields."""
        grid = cls(sum(map(len, parts)), {}, {})
        for field in parts[0].fields:
            options: list[Choice] = []
            picks = []
            for part in parts:
                picks.append(
                    len(options) + part._codes.get(field, np.zeros(len(part))).astype(np.intp)
                )
                options += part._values[field]
            grid = grid.with_field(field, options, np.concatenate(picks))
        return grid

    def __len__(self) -> int:
        return self._count

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self._values)

    @property
    def extra_fields(self) -> list[str]:
        return [field for field in self._values if field.startswith(EXTRA_PREFIX)]

    def rows_with(self, values: Mapping[str, Choice]) -> Indices:
        matches = np.full(self._count, values.keys() <= self._values.keys())
        for field in values.keys() & self._values.keys():
            matches &= self.have(field, values[field])
        return np.flatnonzero(matches)

    def row(self, row: int, fields: Sequence[str]) -> dict[str, Any]:
        return {
            field: self._values[field][self._codes[field][row] if field in self._codes else 0]
            for field in fields
        }

    def with_field(self, field: str, options: Sequence[Choice], picks: Indices) -> Self:
        """Give each row the option that `picks` names for it."""
        code_of = {value: code for code, value in enumerate(dict.fromkeys(options))}
        codes = {name: column for name, column in self._codes.items() if name != field}
        if len(code_of) > 1:
            codes[field] = np.array(
                [code_of[value] for value in options], np.min_scalar_type(len(code_of))
            )[picks]
        return type(self)(self._count, {**self._values, field: tuple(code_of)}, codes)

    def take(self, rows: Indices) -> Self:
        return type(self)(
            len(rows), self._values, {field: codes[rows] for field, codes in self._codes.items()}
        )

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
        """Convert each row's value. `convert` also sees values that are in no row: see `without_unused_values`."""
        converted = np.array([convert(value) for value in self._values[field]])
        return converted.take(self._codes[field]) if field in self._codes else converted[0]

    def number(self, field: str) -> Column:
        """Null counts as 0."""
        return self.map(field, lambda value: float(value or 0))

    def have(self, field: str, *values: Choice) -> Column:
        return self.map(field, lambda value: value in values)

    def values_of(self, field: str) -> set[Choice]:
        return {
            self._values[field][code]
            for code in np.flatnonzero(np.bincount(self._codes.get(field, [0]))).tolist()
        }

    def distinct(self, fields: Sequence[str]) -> tuple[Indices, Indices]:
        """One row for each mix of these fields that occurs, and for every row the number of its mix."""
        key = np.zeros(self._count, np.int64)
        for field in filter(self._codes.__contains__, fields):
            key = key * len(self._values[field]) + self._codes[field]
        _, rows, mixes = np.unique(key, return_index=True, return_inverse=True)
        return rows, mixes


class Recipes(Grid):
    @classmethod
    def of(cls, recipes: Sequence[Recipe]) -> Self:
        return cls.of_rows([recipe.values for recipe in recipes])

    def times(self, extras: Sequence[Extra]) -> Self:
        """Each recipe with each mix of switches, in the order of those."""
        if not any(extras):
            return self
        grid, picks = (
            self.take(np.tile(np.arange(len(self)), len(extras))),
            np.arange(len(extras)).repeat(len(self)),
        )
        for name, _ in extras[0]:
            grid = grid.with_field(
                EXTRA_PREFIX + name, [dict(extra)[name] for extra in extras], picks
            )
        return grid

    def __getitem__(self, row: int) -> Recipe:
        return Recipe.of(self.row(row, (*RECIPE_FIELDS, *self.extra_fields)))

    def __iter__(self) -> Iterator[Recipe]:
        return (self[row] for row in range(self._count))


class Tally(dict[str, Column]):
    """Seconds or bytes by category."""

    @property
    def total(self) -> Column:
        return reduce(operator.add, self.values())

    def __add__(self, other: Mapping[str, Column]) -> "Tally":
        return Tally(
            self,
            **{name: self[name] + part if name in self else part for name, part in other.items()},
        )

    def __mul__(self, factor: Column) -> "Tally":
        return Tally({name: part * factor for name, part in self.items()})

    def take(self, rows: Indices) -> "Tally":
        return Tally(
            {name: part.take(rows) if np.ndim(part) else part for name, part in self.items()}
        )
