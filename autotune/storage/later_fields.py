"""A stored sweep ran with the simplest value of each recipe field that a later release added.

It goes on with those values, also where a profile or a baseline's file now gives another.
"""

from dataclasses import replace

from autotune.inputs.config.command import fields_passed_on
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, Recipe
from autotune.schema.request import Request
from autotune.schema.stages import STAGE_FIELDS
from autotune.schema.template import Template
from autotune.storage.later_readings import with_stored_readings
from autotune.storage.later_trainer_readings import with_stored_trainer_readings
from autotune.storage.manifest import Manifest

# The first release's manifests do not list their fields. It had all but these.
ADDED_SINCE_THE_FIRST = (
    *("expert_tp", "expert_kernel", "moe_dispatcher", "moe_overlap"),
    *("sharding_backend", "sync_each_batch", "sharded_loading", "dp_overlap"),
    *("recompute_modules", "loss_kernel", "fp8_param_gather", "cuda_graphs"),
    *("offload_share", "optimizer_state_dtype", "precision_aware_optimizer"),
    *("technique", "balanced_muon", "collective_dtype"),
    *STAGE_FIELDS,
)


def later_fields(stored: Manifest) -> list[str]:
    """Return the recipe fields that did not exist when the sweep was begun."""
    if stored.recipe_fields is None:
        return list(ADDED_SINCE_THE_FIRST)
    return [field for field in RECIPE_FIELDS if field not in stored.recipe_fields]


def is_of_first_release(stored: Manifest) -> bool:
    """Return whether the sweep was begun with the first release's fields, resumed since or not."""
    return set(ADDED_SINCE_THE_FIRST) <= set(later_fields(stored))


def with_stored_defaults(request: Request, stored: Manifest) -> Request:
    """Return the request as the stored sweep would have understood it.

    A command after `--` is left as it is, since its fields are read from what it really runs.
    """
    request = with_stored_trainer_readings(request, stored)
    request = with_stored_readings(request, stored, keeps_settings=not is_of_first_release(stored))
    later = later_fields(stored)
    if not later or request.trainer.capabilities.edits_command:
        return request
    framework = request.problem.framework
    usual = {field: value for field, value in framework.usual.items() if field not in later}
    problem = replace(request.problem, framework=replace(framework, usual=usual))
    request = replace(request, problem=problem)
    if request.baseline is None:
        return request

    axes, baseline = dict(request.axes), request.baseline.values
    for field in later:
        if axes[field] == (baseline[field],):
            if not _is_hidden_from_trials(request, field):
                continue  # The user pinned it, which makes another sweep.
            axes[field] = ()
        baseline[field] = SIMPLEST.values[field]
    return replace(request, axes=axes, baseline=Recipe.of(baseline))


def _is_hidden_from_trials(request: Request, field: str) -> bool:
    """Return whether the user's script is not told the field, which then follows the baseline."""
    command = request.trainer.command
    if command is None:
        return False
    return field not in fields_passed_on(Template(command), request.problem, request.extra_axes)
