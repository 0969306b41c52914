"""These tests say when a stored sweep is stale, and when it is another sweep.

stored/traced holds two trace sweeps from before profiles named their mechanisms, without their
trials and package versions. Never regenerate it.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.storage.folder import open_folder
from autotune.storage.identity import identity_of
from autotune.storage.provenance import Provenance

STORED = Path(__file__).parent.parent / "stored" / "traced"
TRACE_SWEEP = ["model=tiny", "cluster=h100", "trainer=trace", "out=out"]


def trace_once(request):
    """Open the sweep, and record a trace's conditions."""
    with open_folder(request) as folder:
        Provenance(folder.path, request, []).record(Recipe(), Outcome(status="ok", trainer="trace"))
        return folder


def with_framework(request, **changes):
    framework = replace(request.problem.framework, **changes)
    return replace(request, problem=replace(request.problem, framework=framework))


@pytest.mark.parametrize("framework", ["native", "megatron"])
@pytest.mark.parametrize("recorded", [True, False], ids=["with conditions", "without"])
def test_an_earlier_trace_sweep_is_not_stale(here, framework, recorded):
    shutil.copytree(STORED / framework, here / "old")
    manifest = json.loads((here / "old/sweep.json").read_text())
    if not recorded:
        first_keys = {key: manifest[key] for key in ("format", "id", "identity")}
        (here / "old/sweep.json").write_text(json.dumps(first_keys))
    for _ in range(2):
        folder = trace_once(load_request(["old"]))
        assert (folder.sweep_id, folder.notes) == (manifest["id"], ())


def test_a_trace_depends_on_the_stage_split(here):
    trace_once(load_request([*TRACE_SWEEP, "framework.stage_split=layers"]))
    [note] = trace_once(load_request(TRACE_SWEEP)).notes
    assert "framework.stage_split was layers and is now flops" in note


def test_it_does_not_depend_on_the_export_target(here):
    request = load_request([*TRACE_SWEEP, "framework=megatron"])
    assert trace_once(request) == trace_once(with_framework(request, target=None))


def test_a_renamed_profile_is_a_sweep_of_its_own(here):
    def framework_keys(request):
        return {key: value for key, value in identity_of(request).items() if "framework" in key}

    native = load_request(TRACE_SWEEP)
    megatron = load_request([*TRACE_SWEEP, "framework=megatron"])
    assert framework_keys(native) == {}
    assert framework_keys(megatron) == {"framework": "megatron"}
    assert framework_keys(with_framework(megatron, name="ours")) == {"framework": "ours"}
    assert framework_keys(with_framework(megatron, name="native")) == {"framework": "native"}
    assert framework_keys(with_framework(native, name="ours")) == {
        "framework": "ours",
        "framework.target": "native",
    }


def test_the_manifest_keeps_its_keys(here):
    written = json.loads((trace_once(load_request(TRACE_SWEEP)).path / "sweep.json").read_text())
    assert list(written) == list(json.loads((STORED / "native/sweep.json").read_text()))


@pytest.mark.parametrize(("field", "differs"), [("{flags}", True), ("{recipe}", False)])
def test_a_command_that_uses_the_export_is_another_sweep_for_another_target(here, field, differs):
    words = ["model=gpt2", "cluster=h100", "framework=megatron", "framework.name=ours"]
    request = load_request([*words, f"trainer.command=python train.py {field}"])
    other = with_framework(request, target="deepspeed")
    assert (identity_of(request) != identity_of(other)) == differs
