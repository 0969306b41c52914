"""Profiles that extend each other, and profiles that were written for the first release."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from autotune.inputs.config.frameworks import named_framework
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.files import read_mapping
from autotune.schema.errors import BadInput
from autotune.schema.framework import Framework

STORED = Path(__file__).parents[1] / "stored/format1"
JOB = ["model=llama3-8b", "cluster=h100", "cluster.devices=8"]
SHIPPED = find_presets()["framework"]
MECHANISMS = (
    "model_code",
    "sharding",
    "pipeline_runtime",
    "context_parallel",
    "loss_kernel",
    "expandable_segments",
    "offload_runtime",
)
LINKS = {"extends": "extends: {}\n", "defaults": "defaults: [{}]\n"}


def shipped(name):
    return named_framework(name, find_presets())


@pytest.fixture
def conf(here):
    (here / "conf/framework").mkdir(parents=True)
    return here / "conf"


def write_profiles(conf, **texts):
    for name, text in texts.items():
        (conf / f"framework/{name}.yaml").write_text(text)


def chosen(conf, name, *words):
    return load_request([*JOB, f"framework={name}", *words], config_dir=conf).problem.framework


def looked_up(conf, name):
    """Return the profile as a run table's column and `export --to` find it."""
    return named_framework(name, find_presets(conf))


def from_saved(here, section, *words):
    config = {"model": "llama3-8b", "cluster": "h100", "framework": section}
    (here / "saved.yaml").write_text(yaml.safe_dump(config))
    return load_request(["saved.yaml", *words]).problem.framework


@pytest.mark.parametrize("find", [chosen, looked_up])
@pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)
def test_a_derived_profile_keeps_all_but_its_changes_and_the_aliases(conf, link, find):
    changes = "name: ours\nkernel_factor: 1.5\nchoices:\n  zero: [1]\n  recompute: [none]\n"
    write_profiles(conf, mine=link.format("megatron") + changes)
    megatron = shipped("megatron")
    assert find(conf, "mine") == replace(
        megatron,
        name="ours",
        aliases=(),
        kernel_factor=1.5,
        choices=megatron.choices | {"zero": (1,), "recompute": ("none",)},
    )


@pytest.mark.parametrize("find", [chosen, looked_up])
@pytest.mark.parametrize("first", LINKS.values(), ids=LINKS)
@pytest.mark.parametrize("second", LINKS.values(), ids=LINKS)
def test_a_chain_of_profiles(conf, first, second, find):
    write_profiles(
        conf,
        team=first.format("native") + "name: team\naliases: [old]\nlaunch_us: 7\ntime_error: 1\n",
        mine=second.format("team") + "name: mine\naliases: [new]\nlaunch_us: 9\n",
    )
    expected = replace(shipped("native"), name="mine", aliases=("new",), launch_us=9, time_error=1)
    assert find(conf, "new") == expected


def test_a_profile_is_found_by_the_name_that_run_tables_give_it(conf):
    write_profiles(conf, mine="extends: nemo\nname: Our-Fork\n")
    assert looked_up(conf, "our-fork").target == "megatron-bridge"


def test_hydras_order_of_defaults_holds_in_a_look_up_too(conf):
    write_profiles(
        conf, mine="defaults: [_self_, megatron]\nkernel_factor: 5\nlate_zero1_sum: true\n"
    )
    expected = replace(shipped("megatron"), aliases=(), late_zero1_sum=True)
    assert chosen(conf, "mine") == looked_up(conf, "mine") == expected


def test_a_saved_config_stands_alone(here, conf):
    write_profiles(conf, mine="extends: torchtitan\nname: mine\nlaunch_us: 9\n")
    request = load_request([*JOB, "framework=mine"], config_dir=conf)
    (here / "saved.yaml").write_text(yaml.safe_dump(to_config(request)))
    assert load_request(["saved.yaml"]).problem.framework == request.problem.framework


def test_a_config_file_may_extend_a_profile(here):
    framework = from_saved(here, {"extends": "deepspeed", "name": "mine"})
    assert framework == replace(shipped("deepspeed"), name="mine", aliases=())


def test_an_experiment_may_not_extend_a_profile(conf):
    (conf / "experiment").mkdir()
    (conf / "experiment/x.yaml").write_text("# @package _global_\nframework: {extends: megatron}\n")
    with pytest.raises(BadInput, match=r"x\.yaml sets framework\.extends"):
        load_request([*JOB, "experiment=x"], config_dir=conf)


@pytest.mark.parametrize("find", [chosen, looked_up])
@pytest.mark.parametrize(
    ("profiles", "message"),
    [
        ({"mine": "extends: mine"}, "extends itself: mine -> mine"),
        ({"mine": "extends: b", "b": "defaults: [mine]"}, "extends itself: (b|mine) -> .* -> "),
        ({"mine": "extends: megatorn"}, "extends megatorn, .* Did you mean megatron"),
        ({"mine": "extends: [megatron, native]"}, "which is not a profile"),
        ({"mine": "target: megatorn"}, "framework.target=megatorn .* Did you mean megatron"),
        ({"mine": "extends: native\nlaunch_ms: 1"}, "Did you mean framework.launch_us"),
    ],
)
def test_a_bad_profile_is_refused(conf, profiles, message, find):
    write_profiles(conf, **profiles)
    with pytest.raises(BadInput, match=message):
        find(conf, "mine")


@pytest.mark.parametrize("name", SHIPPED)
def test_a_new_name_changes_nothing_else(name):
    assert read_mapping(SHIPPED[name].path).keys() & {"target", "extends"}
    label = "native" if name == "generic" else "mine"
    assert chosen(None, name, f"framework.name={label}") == replace(shipped(name), name=label)


@pytest.mark.parametrize("file", ["config.yaml", "best.yaml"])
def test_what_the_first_release_saved_is_still_the_built_in_trainer(here, file):
    section = read_mapping(STORED / file)["framework"]
    framework = from_saved(here, section, "framework.name=mine")
    native = shipped("native")
    assert framework.built_in
    for key in (*MECHANISMS, "stage_split"):
        assert getattr(framework, key) == getattr(native, key)


@pytest.mark.parametrize("find", [chosen, looked_up])
def test_a_profile_of_the_first_release_takes_from_its_name_only_what_the_name_gave(conf, find):
    write_profiles(conf, known="name: torchtitan\nlaunch_us: 9\n", unknown="name: unknown\n")
    later_keys = (*MECHANISMS, "version")
    mechanisms = {key: getattr(shipped("torchtitan"), key) for key in later_keys}
    assert find(conf, "known") == Framework(
        name="torchtitan", target="torchtitan", launch_us=9, **mechanisms
    )
    assert find(conf, "unknown") == Framework(name="unknown")


@pytest.mark.parametrize("find", [chosen, looked_up])
def test_a_chain_of_first_release_profiles_goes_by_its_last_name(conf, find):
    write_profiles(conf, copy="name: native\nlaunch_us: 9\n", mine="defaults: [copy]\nname: mine\n")
    assert find(conf, "mine") == Framework(name="mine", launch_us=9)
