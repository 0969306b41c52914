"""Say so where `collective_dtype=int8` leaves gradients unquantised."""

from collections.abc import Iterable, Iterator

from autotune.display.text.lines import Line
from autotune.priors.columns import Recipes, as_float
from autotune.priors.layouts import Layouts
from autotune.priors.pipeline import heaviest_candidates
from autotune.priors.time.zeropp import ZeroPlusPlus
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

NEARLY_ALL = 0.95  # norms and biases are never quantised


def quantised_collectives_lines(recipes: Iterable[tuple[Problem, Recipe]]) -> Iterator[Line]:
    """Yield what the recipes with ZeRO++ send whole, once for each different case."""
    by_problem = {problem: recipe for problem, recipe in recipes if recipe.collective_dtype}
    texts = (_describe_whole_gradients(*case) for case in by_problem.items())
    for text in dict.fromkeys(filter(None, texts)):
        yield "ZeRO++", text


def _describe_whole_gradients(problem: Problem, recipe: Recipe) -> str | None:
    cluster = problem.cluster
    if cluster.nodes == 1:
        return "on one node it quantises only the weights, and sends gradients whole"
    [stage] = heaviest_candidates(Layouts(problem, Recipes.of([recipe])))
    share = as_float(ZeroPlusPlus(stage).quantised_gradients / stage.trained.whole)
    if share >= NEARLY_ALL:
        return None
    return (
        f"it sends {1 - share:.0%} of the gradients whole, since it quantises only matrices whose "
        f"size is a multiple of 2 x {cluster.devices} devices"
    )
