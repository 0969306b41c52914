"""The built-in trainer's losses on real gloo ranks, for the golden master."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict

from support.grids import FORMATS, PARITY
from support.problems import make_run
from support.ranks import Ranks

MOST_RANKS = 2


def loss_curves() -> Iterator[tuple[str, list[str]]]:
    """Yield each case's losses and gradient norms in hexadecimal, to match to the bit."""
    with closing(Ranks(MOST_RANKS)) as ranks:
        for grid in (PARITY, FORMATS):
            for case in grid.cover:
                problem, recipe = grid.run_of(case)
                if case.ranks > MOST_RANKS or recipe.compile:
                    continue
                outcome = ranks.train(make_run(problem, **asdict(recipe)))
                assert outcome.status == "ok", outcome.message
                yield (
                    str(case),
                    [f"{step.loss.hex()}/{step.grad_norm.hex()}" for step in outcome.steps],
                )
