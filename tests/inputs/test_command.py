"""What `trainer=command` searches, and what it refuses."""

import pytest
import yaml

from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.tables.csv_file import as_text, from_text
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.units import MIB
from autotune.search.observations import Observation
from autotune.tuning.preflight import find_candidates


def request_for(template, words=""):
    return load_request(
        ["model=gpt2", "cluster=h100", f"trainer.command={template}", *words.split()]
    )


@pytest.mark.parametrize(
    ("template", "words", "searched"),
    [
        ("run {micro_batch} {dp}", "", {"micro_batch"}),
        ("run {zero} {extra.n}", "recipe.extra.n=8,2", {"zero", "extra.n"}),
        ("run {config}", "framework=deepspeed recipe.offload=none", {"micro_batch", "zero"}),
        (
            "run {config} {recompute}",
            "framework=deepspeed recipe.offload=none",
            {"micro_batch", "zero", "recompute"},
        ),
        ("MAX_TOKENS=8 run {zero:--fsdp} {compile:-c}", "recipe.zero=0,3", {"zero", "compile"}),
        ("run", "", set()),
    ],
)
def test_only_what_reaches_the_script_is_searched(template, words, searched):
    assert set(find_candidates(request_for(template, words), Observer()).varied) == searched


@pytest.mark.parametrize(
    ("formats", "warned"), [("bf16,fp8", ["precision=fp8."]), ("bf16,fp16", [])]
)
def test_a_lossy_choice_is_warned_to_have_no_gate(formats, warned):
    notes = []
    observer = Observer()
    observer.note = notes.append
    find_candidates(request_for("run {precision}", f"recipe.precision={formats}"), observer)
    assert [note.rpartition(" ")[2] for note in notes if "No quality gate" in note] == warned


def test_a_label_leaves_out_the_frameworks_defaults():
    request = request_for("run {micro_batch}", "baseline.micro_batch=2")
    assert request.label(request.problem.model, request.baseline) == "mb2 bf16"


def test_fields_that_are_not_passed_on_take_the_baselines_values():
    request = request_for(
        "run {micro_batch}", "baseline.zero=3 baseline.tp=2 baseline.precision=fp16"
    )
    axes = request.axes
    assert (axes["zero"], axes["tp"], axes["precision"]) == ((3,), (2,), ("fp16",))


@pytest.mark.parametrize(
    ("template", "words", "message"),
    [
        ("run {micro_bach}", "", "Did you mean micro_batch"),
        ("run {extra.n}", "", "recipe.extra.n=a,b"),
        ("run {config}", "", "framework=generic has none"),
        ("run {zero}", "recipe.tp=1,2", "recipe.tp does not reach the script"),
        ("run {zero}", "recipe.extra.n=1,2", "recipe.extra.n does not reach the script"),
        ("run {zero}", "recipe.tp=2 baseline.tp=1", "would run the same command"),
        ("run {recipe}", "recipe.extra.a-b=1", "letters, digits and underscores"),
        ("run {recipe}", "recipe.extra.n=[[1]]", "must be a word"),
        ("run {recipe}", "recipe.extra=3", "must hold names"),
        ("run {recipe}", "recipe.extra.a=range(200) recipe.extra.b=range(200)", "combinations"),
        ("run {recipe}", "baseline.extra.n=1", "In the baseline"),
        ("run {recipe}", "ray.address=auto", "takes no"),
        ("run {recipe}", "model.layers=2,4", "takes no"),
        ("run {recipe}", "trainer=full", "need trainer=command"),
        ("run {zero:--fsdp}", "", "several values of recipe.zero would run the same command"),
        ("run {zero:--fsdp}", "recipe.zero=0,3 baseline.zero=2", "would run the same command"),
        ("run {extra.n:--many}", "recipe.extra.n=1,2", "would run the same command"),
        ("HF_TOKEN=abc run", "", "sets HF_TOKEN"),
        ("null", "recipe.extra.n=1,2", "needs trainer=command"),
    ],
)
def test_a_bad_command_or_axis_is_refused(template, words, message):
    with pytest.raises(BadInput, match=message):
        request_for(template, words)


def test_a_stored_config_gives_the_same_request(here):
    template = r"""bash -c 'run "${{HOME}}" \${{X}} {extra.n}' {extra.on:--on}"""
    words = r"recipe.extra.n=8,2,'${a}',null recipe.extra.on=true,false baseline.extra.n=4"
    request = request_for(template, rf"{words} trainer.pattern=\$\{{(?P<step_time_s>\d+)")
    (here / "saved.yaml").write_text(yaml.safe_dump(to_config(request)))
    again = load_request(["saved.yaml"])
    assert again.trainer.command == template
    assert (again.trainer, again.baseline) == (request.trainer, request.baseline)
    assert again.extra_axes == {"n": (8, 2, "${a}", None), "on": (True, False)}
    assert again.baseline.extra == (("n", 4), ("on", True))


def test_a_file_may_name_presets_and_its_command_chooses_the_trainer(here):
    (here / "mine.yaml").write_text("model: gpt2\ncluster: h100\ntrainer:\n  command: run {zero}\n")
    request = load_request(["mine.yaml"])
    problem = request.problem
    assert (request.trainer.kind, problem.framework.name) == ("command", "generic")
    assert (problem.model.name, problem.cluster.device) == ("gpt2", "h100")
    (here / "mine.yaml").write_text("framework: deepsped\n")
    with pytest.raises(BadInput, match="Did you mean deepspeed"):
        load_request(["mine.yaml"])


def test_on_a_cpu_the_runtime_in_a_peak_does_not_rule_out_larger_batches():
    words = [
        "cluster=cpu",
        "cluster.memory=1GiB",
        "job.seq_len=64",
        "trainer.command=run {micro_batch}",
    ]
    surrogate = find_candidates(load_request(words), Observer()).surrogate
    [row] = surrogate.prior.grid.rows_with({"micro_batch": 1})
    forecast = surrogate.forecast(
        [Observation(row=int(row), speed=1000, peak_bytes=700 * MIB, fitted=True)]
    )
    assert forecast.fit_probability[surrogate.prior.grid.rows_with({"micro_batch": 8})] > 0.5


@pytest.mark.parametrize(
    "text", ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\tx", "\rx", "'=1", "''@a"]
)
def test_a_formula_is_escaped_and_read_back(text):
    assert as_text(text) == f"'{text}"
    assert from_text(as_text(text)) == text


@pytest.mark.parametrize("text", ["gpt2", "a=b", "'tis", ""])
def test_other_text_is_left_alone(text):
    assert as_text(text) == from_text(text) == text


@pytest.mark.parametrize(
    ("more", "warned"), [("", True), ("{accumulation_steps}", False), ("{recipe}", False)]
)
def test_a_micro_batch_that_may_change_the_global_batch_is_warned_of(more, warned):
    notes = request_for(f"run {{micro_batch}} {more}").notes
    assert any("every speed will be wrong" in note for note in notes) == warned


@pytest.mark.parametrize(
    ("words", "global_batch"),
    [("", 48), ("baseline.tp=2", 24), ("recipe.tp=2", 24), ("job.global_batch=16", 16)],
)
def test_deepspeeds_global_batch_follows_from_its_accumulation(here, words, global_batch):
    (here / "ds.json").write_text(
        '{"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}'
    )
    request = request_for("run {recipe}", f"cluster.devices=8 baseline=ds.json {words}")
    assert (request.problem.job.global_batch, request.baseline.micro_batch) == (global_batch, 2)
