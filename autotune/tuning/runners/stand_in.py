"""The built-in trainer may stand in for another framework, wherever its trials run."""

from autotune.priors.stand_in import carried_over
from autotune.schema.model import Model
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request


class StandIn:
    """A runner of the built-in trainer inherits this."""

    _request: Request

    def carry_over(self, outcome: Outcome, model: Model, recipe: Recipe) -> Outcome:
        """Return the outcome as it would be in the framework that is being tuned."""
        stand_in = self._request.stand_in
        if stand_in is None:
            return outcome
        return carried_over(outcome, self._request.problem_of(model), recipe, stand_in)
