"""Choose the pairwise covering sets of the trainer's test grids, in tests/support/covers/.

    PYTHONPATH=tests .venv/bin/python scripts/cover_grids.py [GRID ...]

The search is greedy, with restarts. Libraries for covering arrays minimise the number of cases, but
here one case can cost thirty times as much as another, and which pairs a case checks depends on the
whole recipe.
"""

import argparse
import random
from collections.abc import Iterator
from functools import cache

from support.grids import GRIDS
from support.pairwise import Case, Grid

Pair = tuple[str, str]
RANKS = (1, 2, 4)
HEADER = (
    "# A line is a case: the model, the ranks and the settings. "
    "scripts/cover_grids.py can choose them again.\n"
)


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
    compiling_s = 12 + 5 * case.ranks if recipe.compile else 0
    return training_s + compiling_s


def total_cost_s(grid: Grid, cases: list[Case]) -> float:
    """Return a rough estimate of the CPU seconds of all the cases."""
    return sum(cost_s(grid, case) for case in cases)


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
    """Return the case, changed step by step to check more missing pairs, or the same for less.

    It still checks the kept pair.
    """

    def merit(candidate: Case) -> tuple[int, float, int]:
        gained = grid.pairs_of(candidate) & missing
        if "compile" in candidate.settings:
            # Every further setting means more kernels to compile, so it gets only what it needs.
            gained = {pair for pair in gained if "compile=True" in pair}
        return len(gained), -cost_s(grid, candidate), -len(candidate.settings)

    while True:
        options = [other for other in neighbours(grid, case) if kept in grid.pairs_of(other)]
        chance.shuffle(options)  # ties go another way in each round
        best = max([case, *options], key=merit)
        if best == case:
            return case
        case = best


def best_case_for(
    grid: Grid, pair: Pair, start: Case, missing: set[Pair], chance: random.Random
) -> Case:
    """Return a case that checks the pair, and the most missing pairs for each CPU second."""
    options = []
    for ranks in RANKS:
        resized = start._replace(ranks=ranks)
        if pair in grid.pairs_of(resized):
            options.append(packed(grid, resized, pair, missing, chance))
    return max(options, key=lambda case: len(grid.pairs_of(case) & missing) / cost_s(grid, case))


def filled(
    grid: Grid, cover: list[Case], cheapest_case: dict[Pair, Case], chance: random.Random
) -> list[Case]:
    """Return the cover with cases added until no pair is missing.

    Costly pairs tend to come first, since their cases can take in cheaper pairs as well.
    """

    def noisy_cost_s(pair: Pair) -> float:
        return cost_s(grid, cheapest_case[pair]) * chance.uniform(1, 3)

    missing = cheapest_case.keys() - grid.pairs_in(cover)
    added = []
    # A set's order varies between runs, so it is sorted before the noise is drawn.
    for pair in sorted(sorted(missing), key=noisy_cost_s, reverse=True):
        if pair in missing:
            case = best_case_for(grid, pair, cheapest_case[pair], missing, chance)
            added.append(case)
            missing -= grid.pairs_of(case)
    return cover + added


def covering_set(grid: Grid, rounds: int) -> list[Case]:
    """Return a cover, with its cheapest case first.

    Each round replaces a few similar cases, and is kept if the cover then costs no more.
    """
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
        cover = min(other, cover, key=lambda cases: total_cost_s(grid, cases))
    return sorted(cover, key=lambda case: cost_s(grid, case))


def write_cover(grid: Grid, cover: list[Case]) -> None:
    """Replace the grid's stored cover, and print its size."""
    lines = [" ".join([case.model, str(case.ranks), *case.settings]) + "\n" for case in cover]
    grid.path.write_text(HEADER + "".join(lines))
    print(
        f"{grid.name}: {len(grid.pairs_in(grid.full))} pairs of {len(grid.full)} cases "
        f"in {len(cover)}, about {total_cost_s(grid, cover):.0f} CPU s."
    )


def main() -> None:
    """Choose and write the cover of every grid that is asked for."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("grids", nargs="*", help="their names; all of them by default")
    parser.add_argument("--rounds", type=int, default=600, help="more find a cheaper cover")
    arguments = parser.parse_args()
    for grid in GRIDS:
        if not arguments.grids or grid.name in arguments.grids:
            write_cover(grid, covering_set(grid, arguments.rounds))


if __name__ == "__main__":
    main()
