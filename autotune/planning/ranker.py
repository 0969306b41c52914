"""List the legal recipes of a request with their estimates, opening last resorts as needed."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from autotune.planning.knobs import deferred_knobs, unproven_gain_notes, with_twins
from autotune.planning.pruning import pruned
from autotune.planning.ranking import Estimator, Ranking, offloads_optimizer
from autotune.planning.refinement import refined, with_best_variants
from autotune.planning.stage_choices import MOST_SOLVED, StageChoices
from autotune.planning.stage_search import with_solved_stages
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.uncertainty import SAFE
from autotune.rules.recipes import RULES
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Choice, Recipe, fields_that
from autotune.schema.request import Request
from autotune.search.space import MAX_RECIPES, Space, legal_space

LOW_MEMORY_FIELDS = fields_that(lambda declared: declared.searched_when_memory_is_short)
NO_OFFLOAD: Axes = {"offload": ("none",)}
# With a host link this fast, as a share of the device's own memory, offload may be the fastest way.
POOLED_MEMORY_SHARE = 0.5
MOST_LISTED_IN_A_PLAN = 1_000_000
# Each knob that a command has on doubles its space, and a sweep estimates every recipe many times.
MOST_LISTED_FOR_A_COMMAND = 300_000


@dataclass(frozen=True, kw_only=True)
class Ranker:
    """Ranks recipes under the legality rules of whatever is to run them."""

    for_trials: bool = False
    """Trials are to run them, so their trainer's limits apply."""
    own_command: bool = False
    """The user's command is to run them, and its release may have other limits than ours."""
    refines: bool = True
    """Whatever runs them follows every field, so minor choices are searched unasked."""
    takes_risks: bool = False
    """Borderline recipes are wanted too, since trials will decide or the user has set the risk."""
    most_solved: int = MOST_SOLVED
    """The most recipes whose pipeline stages are solved."""
    most_listed: int = MOST_LISTED_IN_A_PLAN
    """A space with more recipes is pruned by bounds."""
    command_recipe: Recipe | None = None
    """The recipe of a command that is edited. Its knobs are searched on promising recipes alone."""
    runs_trials: bool = False
    """Trials follow, and settle what the prior cannot."""
    searches_offload: bool = False
    """Offload is searched even if a recipe fits without it."""

    @classmethod
    def for_plan(cls, request: Request) -> Self:
        """Return the ranker for a command that runs nothing."""
        own_command = request.trainer.capabilities.runs_own_command
        return cls(
            own_command=own_command,
            refines=_follows_every_field(request),
            takes_risks=request.search.min_fit_probability is not None,
            command_recipe=_command_recipe(request),
        )

    @classmethod
    def for_sweep(cls, request: Request) -> Self:
        """Return the ranker for a command that runs trials."""
        own_command = request.trainer.capabilities.runs_own_command
        return cls(
            for_trials=not own_command,
            own_command=own_command,
            refines=_follows_every_field(request),
            takes_risks=True,
            command_recipe=_command_recipe(request),
            runs_trials=True,
            # Trials may overrule the prior, so as little is left out as can be afforded.
            most_listed=MOST_LISTED_FOR_A_COMMAND if _command_recipe(request) else MAX_RECIPES,
        )

    def space(self, problem: Problem, axes: Axes) -> Space:
        """Return the legal recipes on these axes. Raise BadInput if there is none."""
        return legal_space(
            problem,
            axes,
            for_trials=self.for_trials,
            own_command=self.own_command,
            most_listed=self.most_listed,
        )

    def stage_choices(self, problem: Problem, axes: Axes) -> StageChoices:
        """Return what these axes leave to the solver of pipeline stages."""
        for_trials = self.for_trials or problem.framework.built_in
        return StageChoices(problem, axes, self.refines, for_trials, self.most_solved)

    def rank(
        self,
        problem: Problem,
        axes: Axes,
        min_fit_probability: float,
        estimator: Estimator = estimate_recipes,
    ) -> Ranking:
        """Return the legal recipes with their estimates. Raise BadInput if there is none.

        `offload=auto` is a last resort. It is searched only if nothing fits safely without it,
        or if the host's memory is nearly as fast as the device's.
        """
        ranking = self._rank(problem, axes, min_fit_probability, estimator)
        if self.runs_trials:
            return ranking
        notes = unproven_gain_notes(ranking, self.command_recipe, min_fit_probability)
        return replace(ranking, notes=(*ranking.notes, *notes))

    def _rank(
        self, problem: Problem, axes: Axes, min_fit_probability: float, estimator: Estimator
    ) -> Ranking:
        own = self.command_recipe
        knobs = deferred_knobs(problem.framework, axes, own) if own else {}
        searches_memory = axes["offload"] is None or axes["recompute"] is None

        def ranked(changes: Axes) -> Ranking:
            space = self.space(problem, axes | knobs | changes)
            if space.unlisted:
                ranking = pruned(space, space.unlisted, estimator)
            else:
                estimates = estimator(problem, space.recipes)
                ranking = Ranking(problem, space.recipes, estimates, space.notes, estimator)
            if knobs:
                ranking = with_best_variants(ranking, knobs, min_fit_probability, for_trials=False)
            # Nobody asked for these choices, so the built-in trainer must be able to run them.
            for_trials = self.for_trials or problem.framework.built_in
            if self.refines and searches_memory:
                ranking = refined(
                    ranking, axes | changes, min_fit_probability, for_trials=for_trials
                )
            choices = self.stage_choices(problem, axes)
            ranking = with_solved_stages(
                ranking, choices, min_fit_probability, borderline=self.takes_risks
            )
            return with_twins(ranking, knobs, min_fit_probability) if knobs else ranking

        if axes["offload"] is not None:
            return ranked({})
        safe = max(min_fit_probability, SAFE) if min_fit_probability else 0
        low_memory: Axes = {field: None for field in LOW_MEMORY_FIELDS if axes[field] == ()}
        if problem.framework.usual.get("fused_loss"):  # Such a tool may have no other loss.
            low_memory.pop("fused_loss", None)

        offload_may_win = self.searches_offload or _has_pooled_memory(problem.cluster)
        first_try = {} if offload_may_win else NO_OFFLOAD
        ranking = ranked(first_try)
        best = ranking.best(safe)
        if best:
            # Where memory is short, trials may find the prior wrong about which recipes need the
            # built-in trainer's low-memory loss or update. So every recipe gets them.
            is_short = axes["recompute"] is None and best.recompute != "none"
            if is_short and low_memory and self.for_trials and problem.framework.built_in:
                return ranked(first_try | low_memory)
            return ranking

        ranking = ranked(low_memory)
        if self.for_trials or ranking.best(min_fit_probability) or _steps_on_host(ranking.recipes):
            return ranking
        # A pinned field keeps the built-in trainer from offloading. A plan estimates the offload
        # all the same, and says that no trial can run it.
        with suppress(BadInput):
            offloading = ranked({"offload": _optimizer_offloads(problem)})
            if offloading.best(min_fit_probability):
                return offloading
        return ranking


def _has_pooled_memory(cluster: Cluster) -> bool:
    if cluster.platform == "cpu" or not (cluster.host_link_gb_per_s and cluster.memory_gb_per_s):
        return False
    return cluster.host_link_gb_per_s >= POOLED_MEMORY_SHARE * cluster.memory_gb_per_s


def _follows_every_field(request: Request) -> bool:
    """Return whether a field that no axis names would reach the trainer. A user's may ignore it."""
    trainer = request.trainer
    return trainer.has_built_in_entry and not trainer.capabilities.runs_own_command


def _command_recipe(request: Request) -> Recipe | None:
    return request.baseline if request.trainer.capabilities.edits_command else None


def _optimizer_offloads(problem: Problem) -> tuple[Choice, ...]:
    return tuple(filter(offloads_optimizer, RULES["offload"](problem).searched or ()))


def _steps_on_host(recipes: Recipes) -> bool:
    return any(map(offloads_optimizer, recipes.values_of("offload")))
