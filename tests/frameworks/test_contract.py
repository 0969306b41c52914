"""Every framework's folder keeps to this contract, and a profile's name changes nothing in it."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import asdict, replace

import pytest

from autotune.cli.main import main
from autotune.frameworks import TARGET_NAMES
from autotune.frameworks.launch import LAUNCH, SLURM, launch_script
from autotune.frameworks.legality import completed, legal_values, unlaunchable
from autotune.frameworks.native.limits import untrainable
from autotune.frameworks.targets import target_named
from autotune.frameworks.transformers.libraries import library_of
from autotune.inputs.config.request import load_request
from autotune.planning.export import export
from autotune.schema.environment import ALLOCATOR_VARIABLE
from autotune.schema.errors import BadInput
from autotune.schema.logs import compiled
from autotune.schema.model import Model
from autotune.schema.offload import offloaded
from autotune.schema.recipe import RECIPE_FIELDS, expert_tp_size
from autotune.workload.blocks.mlp import Mlp
from autotune.workload.stack import Layer
from support.exports import drawn
from support.requests import request_of
from support.tables import as_csv

JOB = (
    "model=llama3-8b model.layers=4 cluster=h100 cluster.devices=8 "
    "job.seq_len=512 job.global_batch=16"
)
SMALL_SPACE = f"{JOB} parallelism=none memory=none"
# Megatron's profile allows this, and its release does not.
BEYOND_MEGATRON = f"{SMALL_SPACE} recipe.fused_norm=false"

every_target = pytest.mark.parametrize("name", TARGET_NAMES)


@every_target
def test_a_folder_has_a_profile_of_its_name(name):
    assert target_named(name).name == name
    assert request_of(f"{JOB} framework={name}").problem.framework.target == name


@every_target
def test_it_names_only_recipe_fields_and_a_limit_reads_only_earlier_ones(name):
    target = target_named(name)
    assert set(target.left_to_the_script) <= set(target.recipe_fields) <= set(RECIPE_FIELDS)
    for limit in target.limits:
        assert set(limit.reads) <= set(RECIPE_FIELDS[: RECIPE_FIELDS.index(limit.field)])


class NewMlp(Mlp):
    """A kind of block that no framework has been told of."""


class ModelWithANewBlock(Model):
    @property
    def stack(self):
        layer = Layer((NewMlp(hidden=self.hidden, width=self.ffn_hidden),))
        return replace(super().stack, layers=(layer,) * self.layers)


@every_target
def test_a_block_that_it_does_not_know_is_refused_and_not_left_out(name):
    problem = request_of(f"{JOB} framework={name}").problem
    problem = replace(problem, model=ModelWithANewBlock(**asdict(problem.model)))
    assert target_named(name).inexpressible(problem) == ["NewMlp blocks"]
    assert untrainable(problem) == ["NewMlp blocks"]


@every_target
def test_its_log_formats_give_a_time_under_known_names(name):
    for log_format in target_named(name).log_formats:
        compiled(log_format.pattern.pattern)


@every_target
def test_a_recipe_within_its_limits_has_a_launch(name):
    words, target = f"{JOB} framework={name}", target_named(name)
    for recipe in drawn(words, 10):
        launch = target.export(request_of(words).run(recipe))
        assert launch.config is None or launch.config in launch.files
        assert not launch.files.keys() & {LAUNCH, SLURM}
        expandable = request_of(words).problem.framework.expandable_segments
        assert (ALLOCATOR_VARIABLE in launch.environment) == expandable
        if target.logging_every_step:
            assert target.logging_every_step(launch) != launch
    subprocess.run(["bash", "-n"], input=launch_script(launch, "title"), text=True, check=True)


@every_target
def test_no_field_is_dropped_silently(name):
    words, target = f"{JOB} framework={name}", target_named(name)
    request = request_of(words)
    for recipe in drawn(words, 10):
        launch = target.export(request.run_to_export(recipe))
        for field in set(RECIPE_FIELDS) - set(target.left_to_the_script):
            for changed in neighbours(request.problem, recipe, field):
                other = target.export(request.run_to_export(changed))
                assert other != launch, (recipe.label, changed.label)


def neighbours(problem, recipe, field):
    """Yield the recipes within the limits that run differently, and differ only in this field."""
    for value in legal_values(problem, field, recipe.values, limited=True).values:
        changed = replace(recipe, **{field: value})
        if meaning(problem, changed) != meaning(problem, recipe) and is_legal(problem, changed):
            yield changed


def meaning(problem, recipe):
    """Return the recipe's values, in one form where there are several ways to say the same."""
    shard_group = recipe.shard_group or problem.dp(recipe) * recipe.cp
    has_replicas = problem.dp(recipe) * recipe.cp > 1
    return recipe.values | {
        "zero": recipe.zero if has_replicas else None,
        "expert_tp": expert_tp_size(recipe.tp, recipe.ep, recipe.expert_tp),
        "loss_kernel": recipe.loss_kernel == "in_place" and recipe.fused_loss,
        "offload": offloaded(recipe.offload),
        "offload_share": share_meant(problem, recipe),
        "shard_group": shard_group,
        "attention_kernel": kernel_meant(problem, recipe),
        "sync_each_batch": recipe.sync_each_batch or recipe.zero < 2,
        "sharded_loading": recipe.sharded_loading or recipe.zero < 2,
        "sharding_backend": library_meant(problem, recipe),
    }


def share_meant(problem, recipe):
    if problem.framework.target.startswith("megatron") and not recipe.steps_on_host:
        return min(recipe.offload_share, 1 - 1 / problem.model.layers)  # The last never offloads.
    return recipe.offload_share


def kernel_meant(problem, recipe):
    picks_flex = problem.framework.target == "torchtitan" and (recipe.cp > 1 or recipe.cuda_graphs)
    return "flex" if picks_flex and recipe.attention_kernel == "flash" else recipe.attention_kernel


def library_meant(problem, recipe):
    if problem.framework.target != "transformers":
        return None  # It has only its own.
    library = library_of(problem, recipe.sharding_backend)
    return library if recipe.zero or library == "deepspeed" else "ddp"


def is_legal(problem, recipe):
    values = recipe.values
    return all(
        legal_values(problem, field, values, limited=True).allows(values[field])
        for field in RECIPE_FIELDS
    )


def test_a_field_that_an_export_does_not_write_is_refused_though_the_profile_allows_it():
    problem = request_of(f"{JOB} framework=megatron").problem
    problem = replace(problem, framework=replace(problem.framework, choices={}))
    assert "compile" not in target_named("megatron").recipe_fields
    refusal = unlaunchable(problem, completed(problem, {"compile": True}, checked=True))
    assert "recipe.compile=true is illegal: the export to megatron has no setting" in refusal


def test_the_rules_import_no_frameworks_export():
    code = "import sys, autotune.frameworks.legality; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [module for module in modules if module.endswith(".export") or module == "yaml"]


def derive(folder, parent):
    """Write the profile `mine`, and return the words that choose it."""
    (folder / "conf/framework").mkdir(parents=True)
    (folder / "conf/framework/mine.yaml").write_text(f"extends: {parent}\nname: mine\n")
    return ["framework=mine", "--config-dir", "conf"]


def printed(capsys, *words):
    assert main(list(words)) == 0
    return capsys.readouterr().out


@every_target
def test_a_profiles_name_changes_nothing_in_its_export(here, name):
    request = request_of(f"{SMALL_SPACE} framework={name}")
    renamed = replace(request.problem, framework=replace(request.problem.framework, name="mine"))
    exported, renamed_exported = export(request), export(replace(request, problem=renamed))
    assert renamed_exported.files == exported.files
    assert renamed_exported.to_json() == exported.to_json()


@pytest.mark.parametrize("command", ["plan", "export", "sweep --dry-run trainer=trace"])
def test_a_derived_profile_answers_as_its_parent(here, capsys, command):
    words = [*command.split(), "--json", *SMALL_SPACE.split(), "out=out"]
    parents = printed(capsys, *words, "framework=megatron")
    derived = printed(capsys, *words, *derive(here, "megatron"))
    assert json.loads(derived.replace('"mine"', '"megatron"')) == json.loads(parents)


@pytest.mark.parametrize("name", ["megatron", "native"])
def test_a_derived_profile_predicts_as_its_parent(here, capsys, name):
    run = {**vars(request_of(JOB).problem.model), "device": "h100", "devices": 8}
    run |= {"seq_len": 512, "global_batch": 16}
    (here / "runs.csv").write_text(as_csv(run | {"framework": name}, run | {"framework": "mine"}))
    _, *config_dir = derive(here, name)
    parents, derived = csv.DictReader(
        io.StringIO(printed(capsys, "predict", "runs.csv", *config_dir))
    )
    assert parents["predicted_tokens_per_s_per_device"]
    assert derived == parents | {"framework": "mine"}


@pytest.mark.parametrize("command", ["plan", "export", "sweep --dry-run trainer=trace"])
def test_a_derived_profile_keeps_its_parents_limits(here, capsys, command):
    assert main([*command.split(), *BEYOND_MEGATRON.split(), *derive(here, "megatron")]) == 2
    assert "norms are always fused" in " ".join(capsys.readouterr().err.split())


def test_a_refusal_suggests_a_null_target_which_drops_the_limits_and_the_export(here, capsys):
    words = [*BEYOND_MEGATRON.split(), "framework=megatron"]
    assert main(["plan", *words]) == 2
    assert "framework.target=null" in capsys.readouterr().err
    assert main(["plan", *words, "framework.target=null"]) == 0
    with pytest.raises(BadInput, match="framework=megatron has no export"):
        export(load_request([*words, "framework.target=null"]))


@pytest.mark.parametrize("to", [None, "megatron"])
def test_a_renamed_profile_is_exported_with_its_own_keys(here, to):
    words = "framework=megatron framework.name=deepspeed framework.kernel_factor=2"
    exported = export(request_of(f"{SMALL_SPACE} {words}"), to)
    assert exported.estimate.problem.framework.kernel_factor == 2
    assert (exported.to_json()["target"], str(exported.out)) == ("megatron", "export/megatron")
