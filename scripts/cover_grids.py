"""Choose the pairwise covering sets of the trainer's test grids, and write them to tests/support/covers/.

PYTHONPATH=tests .venv/bin/python scripts/cover_grids.py [GRID ...]

The search is greedy, with restarts. Libraries for covering arrays minimise the number of cases, but here one case
can cost thirty times as much as another, and which pairs a case checks depends on the whole recipe.
"""

import argparse
import random
from collections.abc import Iterator
from functools import cache

from support.grids import GRIDS
from support.pairwise import Case, Grid

Pair = tuple[str, str]
RANKS = (1, 2, 4)
HEADER = "# A line is a case: the model, the ranks and the settings. scripts/cover_grids.py can choose them again.\n"


@cache
def cost_s(grid: Grid, case: Case) -> float:
    """Return a rough estimate of a legal case's CPU seconds."""
    problem, recipe = grid.run_of(case)
    layer_s = 0.15 if problem.model.experts else 0.1
    if recipe.tp > 1:
        layer_s *= 2.5
    if recipe.precision not in ("fp32", "bf16"):
        layer_s *= 2
    training_s = layer_s * problem.model.layers * case.ranks / recipe.pp + 0.2 * case.ranks
    return training_s + (12 + 5 * case.ranks if recipe.compile else 0)


def neighbours(grid: Grid, case: Case) -> Iterator[Case]:
    """Yield the cases that have one setting more or less, or another model."""
    for name in case.settings:
        yield case._replace(settings=tuple(other for other in case.settings if other != name))
    for name in grid.settings:
        if name not in case.settings:
            yield case._replace(settings=(*case.settings, name))
    for model in grid.models:
        yield case._replace(model=model)


def packed(grid: Grid, case: Case, kept: Pair, missing: set[Pair], chance: random.Random) -> Case:
    """Change a case step by step to check more missing pairs, or the same for less, while it checks the kept pair."""

    def merit(candidate: Case) -> tuple[int, float, int]:
        gained = grid.pairs_of(candidate) & missing
        if (
            "compile" in candidate.settings
        ):  # each further setting means more kernels, so it gets only what it needs
            gained = {pair for pair in gained if "compile=True" in pair}
        return len(gained), -cost_s(grid, candidate), -len(candidate.settings)

    while True:
        options = [other for other in neighbours(grid, case) if kept in grid.pairs_of(other)]
        chance.shuffle(options)  # ties go another way in each round
        best = max([case, *options], key=merit)
        if best == case:
            return case
        case = best


def filled(
    grid: Grid, cover: list[Case], cheapest_case: dict[Pair, Case], chance: random.Random
) -> list[Case]:
    """Add cases until no pair is missing. Dear pairs tend to come first, since their cases have room for others."""
    missing = cheapest_case.keys() - grid.pairs_in(cover)
    added = []
    for pair in sorted(
        sorted(missing), key=lambda pair: -cost_s(grid, cheapest_case[pair]) * chance.uniform(1, 3)
    ):
        if pair in missing:
            starts = [cheapest_case[pair]._replace(ranks=ranks) for ranks in RANKS]
            options = [
                packed(grid, start, pair, missing, chance)
                for start in starts
                if pair in grid.pairs_of(start)
            ]
            added.append(
                max(
                    options,
                    key=lambda case: len(grid.pairs_of(case) & missing) / cost_s(grid, case),
                )
            )
            missing -= grid.pairs_of(added[-1])
    return cover + added


def covering_set(grid: Grid, rounds: int) -> list[Case]:
    """Return a cover, cheapest case first. Each round replaces a few alike cases, and is kept if it costs no more."""
    cheapest_case: dict[Pair, Case] = {}
    for case in sorted(grid.full, key=lambda case: cost_s(grid, case)):
        for pair in grid.pairs_of(case):
            cheapest_case.setdefault(pair, case)
    chance = random.Random(0)
    cover = filled(grid, [], cheapest_case, chance)
    for _ in range(rounds):
        name = chance.choice(list(grid.settings))
        alike = [case for case in cover if name in case.settings]
        dropped = [
            *chance.sample(alike, min(len(alike), chance.randint(1, 4))),
            chance.choice(cover),
        ]
        other = filled(grid, [case for case in cover if case not in dropped], cheapest_case, chance)
        cover = min(other, cover, key=lambda cases: sum(cost_s(grid, case) for case in cases))
    return sorted(cover, key=lambda case: cost_s(grid, case))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("grids", nargs="*", help="their names; all of them by default")
    parser.add_argument("--rounds", type=int, default=600, help="more find a cheaper cover")
    arguments = parser.parse_args()
    for grid in GRIDS:
        if not arguments.grids or grid.name in arguments.grids:
            cover = covering_set(grid, arguments.rounds)
            lines = [
                " ".join([case.model, str(case.ranks), *case.settings]) + "\n" for case in cover
            ]
            grid.path.write_text(HEADER + "".join(lines))
            pairs, total_s = (
                len(grid.pairs_in(grid.full)),
                sum(cost_s(grid, case) for case in cover),
            )
            print(
                f"{grid.name}: {pairs} pairs of {len(grid.full)} cases in {len(cover)}, about {total_s:.0f} CPU s."
            )


if __name__ == "__main__":
    main()
