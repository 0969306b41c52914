"""A target is a framework that recipes are exported to. Each folder beside this file has one."""

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from autotune.frameworks.blocks import TRANSFORMER_BLOCKS, unbuilt_parts, unknown_blocks
from autotune.frameworks.cautions import Caution
from autotune.frameworks.launch import MIXED_DEVICES, SLURM, Launch, describe_nodes
from autotune.frameworks.limits import FieldLimit, NotWritten
from autotune.frameworks.log_format import LogFormat
from autotune.frameworks.nodes import WHOLE_NODES_RULE, node_groups
from autotune.frameworks.script_model import with_the_scripts_model, without_towers
from autotune.schema.errors import BadInput
from autotune.schema.framework import Framework
from autotune.schema.kept import KeptSettings
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.schema.run import Run
from autotune.schema.tasks import TaskName
from autotune.workload.blocks.block import Block


@dataclass(frozen=True, kw_only=True)
class Target:
    """This describes one release of a framework: what it can be told to run, and how."""

    name: str
    """The name of its folder with - for _, and the value of `framework.target`."""
    release: str
    """The release that the export is written for, and whose parser the tests use."""
    write: Callable[[Run], Launch]
    """It returns the command and the files of a run that keeps to the limits."""
    recipe_fields: Collection[str]
    """The fields that the export writes, or lists for the user. Any other is limited to being off.

    So a new recipe field is never dropped silently, and needs no edit where it is not supported.
    """
    blocks: Collection[type[Block]] = TRANSFORMER_BLOCKS
    """The kinds of block that the export knows. A model with any other is refused."""
    varied_keys: Collection[str] = ()
    """Those of a model's `variations` that the export writes. A model with any other is refused."""
    writes_the_model: bool = True
    """The export states the architecture. Otherwise the user's script builds it, whatever it is."""
    tasks: tuple[TaskName, ...] = ("lm",)
    """The tasks that the export can express."""
    left_to_the_script: Collection[str] = ()
    """The fields that the config and the flags cannot carry, so the user's script must set them."""
    limits: Sequence[FieldLimit] = ()
    """What this release cannot run.

    Its profile may allow more, since that also predicts the runs of other and patched releases.
    """
    cautions: Sequence[Caution] = ()
    """What this release runs, but warns of."""
    unsupported_settings: Callable[[Problem], Mapping[str, object]] | None = None
    """It returns what the export cannot describe of models and jobs, whatever the recipe.

    Each setting is in words, and has a true value if the problem has it.
    """
    log_formats: Sequence[LogFormat] = ()
    """The lines in which its log gives a step's time."""
    logging_every_step: Callable[[Launch], Launch] | None = None
    """It changes a launch so that those lines are printed for every step."""
    unsuited_settings: Callable[[KeptSettings, Recipe], Sequence[str]] | None = None
    """It names the baseline's kept settings that the export leaves out for a recipe."""
    checkpoint_advice: str = ""
    """What a change of layout means for an existing checkpoint."""
    needs_gpus: bool = True

    def export(self, run: Run) -> Launch:
        """Return the run's launch. Raise BadInput if the model or the job cannot be described."""
        if settings := self.inexpressible(run.problem):
            advice = "Choose another framework."
            if run.problem.job.task not in self.tasks:
                advice = "Put your own command after --, and `plan` or `sweep` will edit that."
            raise BadInput(
                f"An export to {self.name} cannot express {', or '.join(settings)}. {advice}"
            )
        complete = without_towers if self.writes_the_model else with_the_scripts_model
        launch = complete(self.write(run), run.problem)
        cautions = [caution.sentence for caution in self.cautions_of(run.problem, run.recipe)]
        launch = replace(launch, warnings=[*launch.warnings, *cautions])
        return self._placed_on_pools(launch, run) if run.problem.cluster.pools else launch

    def cautions_of(self, problem: Problem, recipe: Recipe) -> list[Caution]:
        """Return what the release would warn of."""
        return [caution for caution in self.cautions if caution.applies(problem, recipe)]

    def _placed_on_pools(self, launch: Launch, run: Run) -> Launch:
        cluster, recipe = run.problem.cluster, run.recipe
        refusal = f"An export to {self.name} cannot launch {recipe.label} on {cluster.label}"
        if not any(MIXED_DEVICES in line for line in launch.command):
            raise BadInput(f"{refusal}: its launcher takes one kind of node. Use one pool.")
        groups = node_groups(cluster, recipe.pp, recipe.stage_devices)
        if not groups:
            raise BadInput(f"{refusal}: {WHOLE_NODES_RULE}. Change recipe.stage_devices or pp.")
        change = (
            f"Start {', and '.join(map(describe_nodes, groups))}. {SLURM} asks for each pool as "
            "a --constraint: put your site's feature or partition there."
        )
        return replace(launch, node_groups=groups, changes=[*launch.changes, change])

    def inexpressible(self, problem: Problem) -> list[str]:
        """Return the settings of the problem's model and job that the export cannot describe."""
        unsupported = self.unsupported_settings(problem) if self.unsupported_settings else {}
        settings = [setting for setting, is_set in unsupported.items() if is_set]
        if problem.job.task not in self.tasks:
            settings.append(f"job.task={problem.job.task}")
        return settings + self._inexpressible_parts(problem)

    def _inexpressible_parts(self, problem: Problem) -> list[str]:
        model, image_tokens = problem.model, problem.job.image_tokens
        if not self.writes_the_model:
            return [] if model.architecture else unknown_blocks(model, self.blocks)
        images = [f"job.image_tokens={image_tokens}"] if image_tokens else []
        return images + unbuilt_parts(model, self.blocks, self.varied_keys)

    @cached_property
    def limits_by_field(self) -> dict[str, list[FieldLimit]]:
        """The limits on each recipe field."""
        by_field: dict[str, list[FieldLimit]] = {field: [] for field in RECIPE_FIELDS}
        for limit in self.limits:
            by_field[limit.field].append(limit)
        for field in RECIPE_FIELDS:
            if field not in self.recipe_fields:
                by_field[field].append(NotWritten(field))
        return by_field


@cache
def target_named(name: str) -> Target:
    """Return the target that has one of `autotune.frameworks.TARGET_NAMES`.

    A folder is imported only when it is asked for, so a trainer needs none of their dependencies.
    """
    folder = name.replace("-", "_")
    target: Target = importlib.import_module(f"autotune.frameworks.{folder}.target").TARGET
    return target


def target_of(framework: Framework) -> Target | None:
    """Return what a profile's recipes are exported to, or None if it has no export."""
    return target_named(framework.target) if framework.target else None
