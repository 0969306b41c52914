"""Commands that must end before Ray starts."""

import json
import multiprocessing
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from autotune.inputs.config.request import load_request
from autotune.planning.ranker import Ranker
from autotune.schema.errors import NothingFits
from autotune.schema.observer import Observer
from autotune.tuning.preflight import find_candidates
from support.commands import BIN, in_process, in_process_with_imports


def imports_of(*words):
    """Run the command, and return its status and the top-level packages that it imported."""
    done = subprocess.run(
        [sys.executable, "-X", "importtime", BIN / "autotune", *words],
        capture_output=True,
        text=True,
    )
    lines = done.stderr.splitlines()
    modules = {
        line.rpartition("|")[2].strip().partition(".")[0]
        for line in lines
        if line.startswith("import time:")
    }
    assert "autotune" in modules
    return done.returncode, modules


@pytest.fixture(scope="module")
def bare_process():
    """Yield a process with no heavy library. Once a command imports one, later cases fail too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@pytest.mark.parametrize(
    "words",
    [["--help"], ["sweep", "--help"], ["presets"], ["config"], ["plan"], ["explain"]],
    ids=" ".join,
)
def test_help_listings_and_plans_import_nothing_heavy(words):
    status, modules = imports_of(*words)
    assert status == 0
    assert not modules & {"torch", "ray", "optuna", "mlflow"}


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("swep", 2, "Did you mean sweep?"),
        ("sweep job.seqlen=64", 2, "Did you mean job.seq_len?"),
        ("sweep model=gtp2", 2, "Did you mean gpt2?"),
        ("sweep recipe.tp=3", 2, "Legal values: 1,2."),
        ("train recipe.tp=1 recipe.pp=1 recipe.micro_batch=3", 2, "Legal values: 1,2,4,8."),
        ("train recipe.zero=1,3", 2, "one recipe"),
        ("sweep cluster=mi300x cluster.devices=4096", 2, "ray.address="),
        (
            "sweep model=llama3-70b cluster=h100 cluster.devices=512 trainer=full",
            2,
            "trainer=trace none",
        ),
        ("sweep cluster=mi355x trainer=slice", 2, "What can be done here"),
        ("sweep trainer=slice trainer.entry=mine.train", 2, "Use trainer=full"),
        ("sweep trainer=trace trainer.screen=true", 2, "means nothing"),
        ("train trainer=trace", 2, "trains nothing"),
        ("calibrate cluster=mi300x cluster.devices=4096", 2, "ray.address="),
        ("calibrate out=results", 2, "must name a YAML file"),
        ("sweep cluster.memory=10MiB cluster.formats=fp32", 3, "the smallest memory that would do"),
        ("train cluster.memory=10MiB cluster.formats=fp32", 3, "the smallest memory that would do"),
        ("sweep model=mixtral-8x7b job.adapter=qlora", 2, "Trials cannot run job.adapter=qlora"),
        ("sweep job.expert_imbalance=0.2", 2, "1.2 is 20% more"),
        ("plan experiment=smoke", 2, "only `autotune sweep` runs"),
        ("sweep framework=megatron recipe.compile=true", 2, "recipe.compile=true"),
        ("train framework=megatron", 2, "not framework=megatron"),
        ("sweep trainer=command", 2, "needs trainer.command"),
        ("sweep trainer.command=no-such-launcher", 2, "is not a program here"),
        (
            "sweep trainer.command={python} cluster=cpu cluster.memory=256MiB",
            3,
            "its whole process",
        ),
        (
            "plan model=llama3-8b cluster=l40s cluster.devices=2 recipe.offload=none",
            3,
            "recipe.offload=optimizer",
        ),
        ("explain recipe.zero=1,3", 2, "one recipe"),
        ("sweep baseline.micro_batch=3", 2, "In the baseline"),
        (
            "sweep cluster.disk=1GiB cluster.disk_path=missing",
            2,
            "is not a folder that can be written",
        ),
        ("sweep baseline.tp=4", 2, "In the baseline"),
        ("sweep model.kv_heads=null,2", 2, "null alone"),
        ("sweep baseline=mine.yaml", 2, "is not a file"),
        ("sweep search.history=missing.csv", 2, "cannot be read"),
        ("sweep search.objective=cost", 2, "cluster.price_per_device_hour"),
        ("sweep search.headroom=5", 2, "0.05 is 5%"),
        ("plan model.heads=4,8", 2, "this command takes one model"),
        ("replay missing.csv", 2, "cannot be read"),
        ("replay missing.csv model=gpt2", 2, "means nothing to a replay"),
        ("predict missing.csv", 2, "cannot be read"),
        ("ui", 2, "Run `autotune sweep` first"),
    ],
)
def test_bad_input_ends_early_and_leaves_nothing(here, bare_process, words, status, message):
    done, modules = bare_process.submit(
        in_process_with_imports, *words.split(), status=status, cwd=here
    ).result()
    assert message in done.stderr
    assert "autotune" in modules
    assert not modules & {"torch", "ray", "mlflow"}
    assert not list(here.iterdir())


@pytest.mark.parametrize(
    ("words", "kinds"),
    [
        (
            "cluster.memory=20MiB cluster.formats=fp32",
            "cluster.memory recipe.offload cluster.devices job.adapter",
        ),
        (
            "model=llama3-8b cluster=h100 recipe.zero=0 recipe.tp=1 recipe.pp=1",
            "cluster.memory recipe.zero recipe.offload recipe.optimizer job.adapter",
        ),
        (
            "model=llama3-8b cluster=h100 job.seq_len=1048576 recipe.fused_loss=false",
            "cluster.memory recipe.fused_loss cluster.devices job.seq_len",
        ),
        (
            "model=llama3-70b cluster=h100",
            "cluster.memory recipe.offload cluster.devices recipe.master_weights job.adapter",
        ),
    ],
)
@pytest.mark.heavy
def test_each_suggestion_makes_the_job_fit(words, kinds):
    words = f"{words} recipe.offload=none"
    with pytest.raises(NothingFits) as raised:
        find_candidates(load_request(words.split()), Observer())
    suggestions = re.findall(r"^  (.*?), ", str(raised.value), re.MULTILINE)
    assert len(suggestions) == len(kinds.split())
    for suggestion, kind in zip(suggestions, kinds.split(), strict=True):
        assert suggestion.startswith(kind)
        request = load_request(f"{words} {suggestion}".split())
        assert len(find_candidates(request, Observer()))
        ranking = Ranker.for_sweep(request).rank(request.problem, request.axes, 0.5)
        assert ranking.estimates.fit_probability.max() >= 0.9


def test_config_prints_what_it_can_read_back(here):
    (here / "mine.yaml").write_text(in_process("config", "model=gpt2", "recipe.tp=1,2").stdout)
    config = json.loads(in_process("config", "mine.yaml", "--json", "job.seq_len=32").stdout)
    assert config["model"]["vocab"] == 50257
    assert (config["recipe"]["tp"], config["job"]["seq_len"]) == ([1, 2], 32)


def test_presets_lists_the_users_too(here):
    (here / "conf/model").mkdir(parents=True)
    (here / "conf/model/mine.yaml").write_text("# Our own.\nlayers: 1\n")
    listing = in_process("presets", "model", "--config-dir", "conf").stdout
    assert re.search(r"mine +Our own\.", listing)
    assert "llama3-8b" in listing


def test_train_writes_the_simplest_recipe_that_fits_for_torchrun(here):
    done = in_process(
        "train", "cluster.memory=70MiB", "recipe.precision=bf16", "--write", "run.json", "--json"
    )
    assert json.loads(done.stdout) == json.loads((here / "run.json").read_text())
    recipe = json.loads(done.stdout)["recipe"]
    assert (recipe["micro_batch"], recipe["tp"]) == (1, 1)
    assert (recipe["zero"], recipe["recompute"]) == (1, "none")


def test_a_name_that_the_locale_cannot_spell_is_escaped(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = subprocess.run(
        [BIN / "autotune", "config", "model.name='modèle'"], capture_output=True, check=True
    )
    assert rb"mod\xe8le" in done.stdout
