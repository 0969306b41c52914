"""Plug-ins are found by their name, run only when named, checked, and narrow what is legal."""

import inspect
import json
import pickle
import sys
from pathlib import Path

import pytest

import autotune
from autotune.cli.completers import _settings
from autotune.frameworks.legality import check_recipe, completed
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.config.stored_plugins import plugins_section, stored_plugins
from autotune.inputs.tables.run_table import read_run_table
from autotune.schema.errors import BadInput
from autotune.schema.plugin import Plugin, config_dir_of
from autotune.schema.problem import Problem
from autotune.search.space import legal_space
from support.commands import in_process
from support.plugins import BODY_LINE, has_run, install, write_plugin
from support.requests import problem_of

LLAMA = ["model=llama3-8b", "cluster=h100"]
CHANGES_MLPS = "matrices = ('mlp.*',)\ndef matmul(self, x, w): return x @ w.T"


def request_with(folder, *words):
    return load_request([*LLAMA, *words], config_dir=folder)


def problem_with(path, words="model=llama3-8b cluster=h100"):
    plain = problem_of(words)
    plugin = Plugin(name=path.stem, path=str(path), source=path.read_text())
    return Problem(**vars(plain) | {"plugins": (plugin,)})


def test_only_the_named_plugin_runs_and_only_once(tmp_path):
    named, other = write_plugin(tmp_path, "named"), write_plugin(tmp_path, "other")
    listing = autotune.presets("technique", config_dir=tmp_path).groups["recipe.technique"]
    assert listing == dict.fromkeys(["named", "other"], "A technique for a test.")
    assert _settings("recipe.technique=null,o", {}, tmp_path) == ["recipe.technique=null,other"]
    with pytest.raises(BadInput, match=r"has no nammed.py.* Did you mean named\?"):
        request_with(tmp_path, "recipe.technique=nammed")
    request = request_with(tmp_path, "recipe.technique=auto")
    assert request.axes["technique"] == (None,)
    assert "tries no plug-in" in " ".join(request.notes)
    assert not has_run(named)

    request = request_with(tmp_path, "recipe.technique=null,named", "baseline.technique=named")
    assert request.axes["technique"] == (None, "named")
    assert request.baseline.technique == "named"
    assert Path(f"{named}.ran").read_text() == "x"
    assert not has_run(other)


@pytest.mark.parametrize("name", ["'../mine'", "/tmp/mine", "mine.py", "24sparse", "false"])
def test_a_name_is_never_a_path(name):
    with pytest.raises(BadInput, match=r"must be null, or a name .* starts with a letter"):
        request_with(None, f"recipe.technique={name}")


def test_files_that_get_passed_around_name_no_code(tmp_path):
    path = write_plugin(tmp_path, "mine")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "shared.yaml").write_text(
        "# @package _global_\ndefaults: [tiny@model]\nrecipe: {technique: mine}\n"
    )
    with pytest.raises(BadInput, match="names a technique, which would run code"):
        load_request(["model=shared", "cluster=h100"], config_dir=tmp_path)
    (tmp_path / "theirs.yaml").write_text("recipe: {technique: [null, mine], zero: 3}\n")
    with pytest.raises(BadInput, match=r"Add baseline\.technique=mine"):
        request_with(tmp_path, f"baseline={tmp_path / 'theirs.yaml'}")
    assert not has_run(path)


def test_a_baseline_and_a_case_do_without_the_sweeps_technique(tmp_path):
    write_plugin(tmp_path, "mine")
    write_plugin(tmp_path, "wide", "needs = {'precision': ('fp32',)}")
    request = request_with(tmp_path, "recipe.technique=mine", "baseline.zero=3")
    assert request.baseline.technique is None

    cases = {"own": "", "plain": "recipe.technique=null", "other": "recipe.technique=wide"}
    (tmp_path / "cases.json").write_text(json.dumps(to_config(request) | {"cases": cases}))
    request = load_request([str(tmp_path / "cases.json")], config_dir=tmp_path)
    assert [(case.recipe.technique, case.recipe.precision) for case in request.cases] == [
        ("mine", "bf16"),
        (None, "bf16"),
        ("wide", "fp32"),
    ]


def test_an_entry_point_is_listed_unrun_and_may_import_from_its_package(tmp_path, monkeypatch):
    body = "def cost(self, problem):\n    from .rates import X\n    return Cost(weight_share=X)"
    path = write_plugin(tmp_path / "lab_package", "thin", body)
    (path.parent / "__init__.py").touch()
    (path.parent / "rates.py").write_text("X = 0.25\n")
    install(tmp_path, "lab", "thin = lab_package.thin:Mine\nlost = lab_package.lost")
    monkeypatch.syspath_prepend(tmp_path)

    assert autotune.presets().groups["recipe.technique"]["thin"] == "From lab 1.0."
    assert "lab_package" not in sys.modules
    problem = request_with(None, "recipe.technique=thin").problem
    assert problem.technique("thin").cost.weight_share == 0.25
    stored = stored_plugins(plugins_section([problem])["plugins"], tmp_path / "config.yaml")
    assert stored["thin"].release == "lab 1.0"
    assert config_dir_of(stored.values()) is None
    with pytest.raises(BadInput, match=r"lab_package.lost, which has no \.py file"):
        request_with(None, "recipe.technique=lost")
    install(tmp_path / "more", "rival", "thin = rival")
    monkeypatch.syspath_prepend(tmp_path / "more")
    with pytest.raises(BadInput, match=r"rival 1.0 and lab 1.0 each have"):
        request_with(None, "recipe.technique=thin")


def test_an_entry_point_names_its_own_class_and_its_package_may_print(tmp_path, monkeypatch):
    for name in ("right", "wrong"):
        write_plugin(tmp_path / "loud_package", name)
    (tmp_path / "loud_package" / "__init__.py").write_text("print('Welcome')")
    install(tmp_path, "loud", "right = loud_package.right:Mine\nwrong = loud_package.wrong:Cost")
    monkeypatch.syspath_prepend(tmp_path)

    done = in_process("config", *LLAMA, "recipe.technique=right", "--json")
    assert json.loads(done.stdout)["recipe"]["technique"] == "right"
    assert "Welcome" in done.stderr
    with pytest.raises(BadInput, match=r"Make the entry point loud_package\.wrong:Mine"):
        request_with(None, "recipe.technique=wrong")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def cost(self", f"line {BODY_LINE}): SyntaxError"),
        ("1 / 0", f"line {BODY_LINE}): ZeroDivisionError"),
        ("raise SystemExit(3)", f"line {BODY_LINE}): it calls sys.exit(3)"),
        ("import its_neighbour", "can import only what is installed"),
        ("def cost(self, problem):\n    return problem.nope", f"line {BODY_LINE + 1}): Attribute"),
        ("name = 'other'", "has name = 'other'. It needs name = 'mine'"),
        ("del name", "Mine has no name"),
        ("del lossy", "lossy is missing"),
        ("lossy = 'no'", "lossy is 'no', which must be True or False"),
        ("needs = {'zeroo': (1,)}", "Did you mean zero?"),
        ("needs = {'tp': 1}", "needs['tp'] is 1, which must be a tuple"),
        ("needs = ['tp']", "needs is ['tp'], which must be a Mapping"),
        ("matrices = 'mlp.*'", "must be a tuple of patterns"),
        ("def matmul(self, x, w): ...", "has matmul() but no matrices"),
        ("def cost(self, problem): return {}", "cost() returns {}, which must be a Cost"),
        ("def cost(self, problem): return Cost(forward_share=-1)", "forward_share=-1"),
        ("def cost(self, problem): return Cost(weight_share=float('nan'))", "weight_share=nan"),
        ("def refusal(self, problem): return True", "must be a str or None"),
        ("def is_emulated(self, problem): ...", "returns None, which must be True or False"),
    ],
)
def test_a_broken_plugin_is_named_with_its_fault(tmp_path, body, message):
    path = write_plugin(tmp_path, "mine", body)
    with pytest.raises(BadInput) as caught:
        problem_with(path).technique("mine")
    assert str(caught.value).startswith(f"In the plug-in mine ({path}")
    assert message in str(caught.value)


def test_a_needed_value_must_be_one_of_its_field(tmp_path):
    write_plugin(tmp_path, "mine", "needs = {'recompute': ('all',)}")
    with pytest.raises(BadInput, match=r"needs\['recompute'\] has 'all'. recipe.recompute=all"):
        request_with(tmp_path, "recipe.technique=mine")


def test_a_file_from_windows_that_prints_leaves_the_json_whole(tmp_path):
    path = write_plugin(tmp_path, "mine", "print('café')")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    done = in_process("config", *LLAMA, "recipe.technique=mine", "--config-dir", tmp_path, "--json")
    assert json.loads(done.stdout)["recipe"]["technique"] == "mine"
    assert "café" in done.stderr


def test_two_versions_stay_apart_without_their_file(tmp_path):
    plugins = []
    for share in (0.5, 0.25):
        body = (
            f"import dataclasses\n@dataclasses.dataclass\nclass Part:\n    share: 'float' = {share}"
        )
        path = write_plugin(tmp_path, "mine", body)
        plugins.append(pickle.loads(pickle.dumps(problem_with(path).plugin("mine"))))
        path.unlink()
    for plugin, share in zip(plugins * 2, (0.5, 0.25) * 2, strict=True):
        part = plugin.technique.Part()
        assert pickle.loads(pickle.dumps(part)).share == share
        assert f"= {share}" in inspect.getsource(type(plugin.technique))


def test_needs_narrow_the_search_and_overrule_defaults(tmp_path):
    needs = {
        "zero": (1,),
        "recompute": ("mlp",),  # which `auto` does not try
        "recompute_share": (0.3,),  # which no rule lists
        "optimizer": ("muon",),
        "balanced_muon": (True,),  # which is otherwise left off unasked
    }
    write_plugin(tmp_path, "mine", f"needs = {needs}\n{CHANGES_MLPS}")
    request = request_with(tmp_path, "recipe.technique=null,mine", "recipe.micro_batch=1")
    recipes = legal_space(request.problem, request.axes).recipes
    mine = recipes.take(recipes.rows_with({"technique": "mine"}))
    for field, values in (needs | {"tp": (1,)}).items():
        assert mine.values_of(field) == set(values)
    plain = recipes.take(recipes.rows_with({"technique": None}))
    assert plain.values_of("tp") == {1, 2, 4, 8}


@pytest.mark.parametrize(
    ("body", "words", "fields", "message"),
    [
        ("def refusal(self, problem): return 'It is shy.'", "", {}, "illegal: It is shy. Legal"),
        ("needs = {'zero': (0, 1)}", "", {"zero": 3}, "technique=mine needs zero=0,1. Legal"),
        ("matrices = ('mpl.*',)", "", {}, "match none of llama3-8b's: attention."),
        ("matrices = ('*',)", "model=mixtral-8x7b", {}, "routed experts"),
        (CHANGES_MLPS, "job.adapter=lora", {}, "job.adapter=lora would freeze"),
        (CHANGES_MLPS, "", {"tp": 2}, "tp splits them"),
        (CHANGES_MLPS, "", {"precision": "fp8"}, "replaces the same layers"),
        (
            "def optimizer(self, model, run): ...",
            "",
            {"optimizer": "muon"},
            "needs optimizer=adamw",
        ),
    ],
)
def test_what_a_technique_cannot_do_is_refused(tmp_path, body, words, fields, message):
    problem = problem_with(write_plugin(tmp_path, "mine", body), f"{' '.join(LLAMA)} {words}")
    with pytest.raises(BadInput, match=message):
        check_recipe(problem, completed(problem, {"technique": "mine"} | fields))


@pytest.mark.parametrize(
    "word", ["framework=megatron", "framework=transformers", "trainer.command=train {recipe}"]
)
def test_no_other_trainer_takes_a_plugin(tmp_path, word):
    path = write_plugin(tmp_path, "mine")
    with pytest.raises(BadInput, match="which only the built-in trainer runs"):
        request_with(tmp_path, "recipe.technique=mine", word)
    assert not has_run(path)


def test_a_table_runs_no_plugin(tmp_path):
    path = write_plugin(tmp_path, "Mine")
    table = tmp_path / "runs.csv"
    table.write_text(
        "device,devices,layers,hidden,heads,ffn_hidden,vocab,seq_len,global_batch,technique\n"
        "h100,8,4,256,4,512,1024,128,8,Mine\n"
    )
    _, [row] = read_run_table(table, find_presets(tmp_path))
    assert "a table never runs one" in str(row)
    assert not has_run(path)
    _, [row] = read_run_table(table, find_presets(), like=problem_with(path))
    assert row.recipe.technique == "Mine"
