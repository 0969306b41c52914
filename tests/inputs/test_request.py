"""Presets, overrides and saved configs give a request, or an error that explains itself."""

import re

import pytest
from omegaconf import OmegaConf

from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request, load_requests
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.tables.columns import COLUMNS
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, as_typed
from autotune.schema.units import GIB, MIB


def load(words="", **options):
    return load_request(words.split(), **options)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_the_demo_applies_only_when_neither_model_nor_cluster_is_named():
    demo = load("search.trials=3").problem.cluster
    assert (demo.platform, demo.devices, demo.memory_bytes) == ("cpu", 2, 96 * MIB)
    assert load("model=tiny").problem.cluster.memory_bytes > demo.memory_bytes
    assert load("cluster=h100").problem.cluster.memory_bytes > 79 * GIB


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("recipe.micro_batch=4", (4,)),
        ("recipe.micro_batch=4,1,4", (1, 4)),
        ("recipe.micro_batch=[1,2]", (1, 2)),
        ("recipe.micro_batch=choice(1,8)", (1, 8)),
        ("recipe.micro_batch=range(2,7,2)", (2, 4, 6)),
        ("recipe.micro_batch=auto", None),
        ("+recipe.zero=3", (3,)),
        ("recipe.sequence_parallel=true", (True,)),
        ("recipe.recompute=none,'full'", ("full", "none")),
    ],
)
def test_the_sweep_grammar_sets_an_axis_whichever_groups_are_chosen(word, values):
    field = word.partition("=")[0].partition(".")[2]
    assert load(f"parallelism=none memory=none {word}").axes[field] == values


@pytest.mark.parametrize("field", RECIPE_FIELDS)
def test_every_recipe_field_is_a_config_key_and_a_run_table_column(field):
    value = getattr(SIMPLEST, field)
    assert load(f"cluster=h100 recipe.{field}=[{as_typed(value)}]").axes[field] == (value,)
    assert field in COLUMNS


def test_groups_choose_axes():
    assert load().axes["zero"] is None
    assert load("parallelism=none").axes["zero"] == ()
    assert load("cluster=v100").axes["precision"] == ("fp16",)
    assert load("cluster=b200 precision=mx").axes["precision"] == ("bf16", "mxfp4", "mxfp8")
    assert load("cluster=h100").axes["precision"] == ("bf16",)
    assert load("cluster=h100 precision=all").axes["precision"] == ("bf16", "fp32", "fp8")


def test_a_format_that_is_not_native_is_searched_only_when_emulated_or_pinned():
    request = load("cluster.formats=fp32 precision=bf16")
    assert request.axes["precision"] == ("fp32",)
    assert "Left out: bf16" in request.notes[0]
    emulated = load("cluster.formats=fp32 precision=bf16 trainer.emulate=true")
    assert emulated.axes["precision"] == ("bf16", "fp32")
    assert load("cluster.formats=fp32 recipe.precision=bf16").axes["precision"] == ("bf16",)


@pytest.mark.parametrize(
    ("size", "size_bytes"), [("2GiB", 2 * GIB), ("1.5 gib", 3 * GIB // 2), ("80GB", 80 * 10**9)]
)
def test_a_size_is_read_with_its_unit(size, size_bytes):
    request = load_request(["cluster=h100", f"cluster.memory={size}"])
    assert request.problem.cluster.memory_bytes == size_bytes


def test_derived_values_follow_overrides():
    problem = load("model=gpt2 cluster=h100 model.heads=6 job.seq_len=${model.hidden}").problem
    assert (problem.model.kv_heads, problem.model.head_dim) == (6, 128)
    assert (problem.job.seq_len, problem.job.global_batch) == (768, 64)
    assert load("model=gpt2 cluster=h100").problem.job.seq_len == 1024


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("job.seqlen=8", "Did you mean job.seq_len?"),
        ("+job.seqlen=8", "Did you mean job.seq_len?"),
        ("seq_len=8", "Did you mean job.seq_len?"),
        ("job.micro_batch=2", "Did you mean recipe.micro_batch?"),
        ("serch.trials=2", "Did you mean search.trials?"),
        ("modle=gpt2", "Did you mean model?"),
        ("model=lama3-8b", "Did you mean llama3-8b?"),
        ("cluster=h10", "Did you mean h100?"),
        ("cluster.device=h100", "Use cluster=h100"),
        ("precision=bf61", "Did you mean bf16?"),
        ("precision=bf16,fp32", "only recipe.* fields take lists"),
        ("job.seq_len=8,192", "not the list 8,192"),
        ("job.seq_len=abc", "job.seq_len=abc is not valid"),
        ("job.seq_len=true", "must be a number"),
        ("job.seq_len=1.5", "job.seq_len=1.5 is not valid"),
        ("job.seq_len=0", "must be greater than 0"),
        ("job.seq_len=null", "job.seq_len=null is not valid"),
        ("job.seq_len=", "is not KEY=VALUE"),
        ("job.seq_len=${job.nope}", "job.seq_len cannot be resolved"),
        ("job.learning_rate=nan", "must be greater than 0"),
        ("job.global_batch=1e15", "over the limit"),
        ("job.data=missing.txt", "cannot be read"),
        ("model.heads=7", "must divide model.hidden=256"),
        ("model.heads=0", "must be greater than 0"),
        ("model.kv_heads=3", "must divide model.heads=8"),
        ("model.layers=null", "model.layers must be set"),
        ("cluster.memory=80", "with its unit"),
        ("cluster.memory=-1GiB", "greater than 0"),
        ("cluster.devices=0", "greater than 0"),
        ("cluster=h100 cluster.devices=12", "whole nodes"),
        ("recipe.tp=range(8,1)", "has no values"),
        ("recipe.tp=range(1,8,0)", "cannot be read"),
        ("recipe.tp=range(1,99999999999)", "more than 10,000 values"),
        ("recipe.tp=interval(1,8)", "cannot be read"),
        ("recipe.recompute=some", "'none', 'attention', 'mlp', 'selective' or 'full'"),
        ("recipe.pp=0", "must be greater than 0"),
        ("recipe.recompute_share=1.5", "at most 1"),
        ("recipe.offload=optimiser", "join any of activations"),
        ("framework=megatorn", "Did you mean megatron?"),
        ("framework.exposed_share=2", "from 0 to 1"),
        ("cluster.price=2", "Did you mean cluster.price_per_device_hour?"),
        ("cluster.host_memory=64", "with its unit"),
        ("cluster=h100,b200", "in `autotune plan`"),
        ("model.experts=8", "model.experts_per_token=0 must be greater than 0"),
        ("job.data=~nobody-at-all/x", "cannot be read"),
        (f"model={'x' * 300}", "is not a preset"),
        ("ray.address=local", "Leave it out"),
        ("trainer.steps=2", "Use at least 3"),
        ("trainer.warmup_steps=1", "at least 2"),
        ("ray.address=ray://head:10001", "Ray Client"),
        ("sweeps/missing", "is not KEY=VALUE"),
    ],
)
def test_bad_input_is_explained(words, message):
    with pytest.raises(BadInput) as raised:
        load(words)
    assert message in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_reads_the_same_however_it_was_saved(here, encoding):
    (here / "a=b ${c}, d.txt").write_bytes("café\r\nau lait".encode(encoding))
    assert load_request(["job.data=a=b ${c}, d.txt"]).text == "café\nau lait"


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "is empty"), (b"a\0b", "binary"), (b"caf\xe9 au", "not UTF-8")]
)
def test_a_file_that_is_not_text_is_refused(here, content, message):
    (here / "data").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        load("job.data=data")


def test_a_saved_config_gives_the_same_request_and_takes_overrides(here):
    (here / "${text}.txt").write_text("some words")
    request = load(
        "model=gpt2 cluster=h100 cluster.memory=1.3GiB recipe.zero=1,3 "
        "job.grad_clip=null job.data=${text}.txt"
    )
    (here / "saved.yaml").write_text(OmegaConf.to_yaml(to_config(request)))
    assert load("saved.yaml") == request
    assert load("saved.yaml search.trials=99").search.trials == 99
    with pytest.raises(BadInput, match="already chosen its groups"):
        load("saved.yaml model=tiny")


@pytest.mark.heavy
def test_every_preset_loads_and_describes_itself():
    for group, presets in find_presets().items():
        for name, preset in presets.items():
            assert preset.description
            needed = "trainer.command=true" if (group, name) == ("trainer", "command") else ""
            assert load(f"{group}={name} {needed}").problem.model.parameters > 0


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gpt2", 124_439_808),
        ("smollm2-135m", 134_515_008),
        ("qwen2.5-1.5b", 1_543_714_304),
        ("llama2-7b", 6_738_415_616),
        ("mistral-7b", 7_241_732_096),
        ("llama3-8b", 8_030_261_248),
        ("qwen3-8b", 8_190_735_360),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("llama3.2-1b", 1_235_814_400),
        ("gpt3-2.7b", 2_651_553_280),
        ("gpt3-13b", 12_853_386_240),
        ("gpt3-175b", 174_604_259_328),
        ("qwen3-32b", 32_762_123_264),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3-235b-a22b", 235_093_634_560),
        ("mixtral-8x7b", 46_702_792_704),
        ("deepseek-v3", 671_026_404_352),
        ("gpt-oss-20b", 20_914_757_184),
        ("instella-3b", 3_112_675_840),
        ("olmoe-1b-7b", 6_919_161_856),
        # Transformers 5.27 counts these, for the config.json that each preset cites.
        ("deepseek-v3.2", 671_877_929_216),
        ("glm-5", 743_911_199_232),
        ("gpt-oss-120b", 116_829_156_672),
        ("kimi-k2", 1_026_408_209_408),
        ("minimax-m2.5", 228_689_748_992),
        ("nemotron-h-56b", 56_324_350_464),
        ("nemotron3-nano", 31_577_937_344),
        ("nemotron3-super", 120_668_687_360),
        ("qwen3.5-27b", 26_895_998_464),
        ("qwen3.5-35b-a3b", 34_660_610_688),
        ("qwen3.5-397b-a17b", 396_346_350_336),
    ],
)
def test_presets_have_their_published_parameter_counts(name, parameters):
    assert load(f"model={name}").problem.model.parameters == parameters


@pytest.mark.parametrize(("name", "parameters"), [("zaya1-base", 8.84e9), ("glm-130b", 130e9)])
def test_an_approximate_preset_says_so(name, parameters):
    request = load(f"model={name}")
    assert request.problem.model.parameters == pytest.approx(parameters, rel=0.015)
    assert "is approximate" in request.notes[0]


def test_every_catalogue_device_names_its_source():
    for name, preset in find_presets()["cluster"].items():
        if name not in ("cpu", "local"):
            assert re.search(r"^# (Source|Unverified): ", preset.path.read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("alias", "name"),
    [("megatron-lm", "megatron"), ("nemo", "megatron-bridge"), ("HF_Trainer", "transformers")],
)
def test_a_framework_is_found_by_any_of_its_names(alias, name):
    assert load(f"framework={alias}").problem.framework.name == name


def test_lists_of_clusters_and_sizes_give_a_request_each_with_one_job(here):
    write(here / "offer.yaml", "device: h200\nprice_per_device_hour: 3\n")
    requests = load_requests(["model=gpt2", "cluster=mi300x,offer.yaml", "cluster.devices=8,16"])
    labels = ["8 x mi300x", "16 x mi300x", "8 x h200 (offer)", "16 x h200 (offer)"]
    assert [request.problem.cluster.label for request in requests] == labels
    assert {request.problem.job.global_batch for request in requests} == {128}


def test_a_preset_that_builds_on_another_has_its_own_name(here):
    write(here / "conf/model/deep.yaml", "defaults: [gpt2]\nlayers: 24\n")
    model = load("model=deep", config_dir=here / "conf").problem.model
    assert (model.name, model.layers, model.hidden) == ("deep", 24, 768)


def test_a_config_dir_adds_presets_and_groups(here):
    write(
        here / "it's/model/mine.yaml",
        "layers: 3\nhidden: 64\nheads: 4\nffn_hidden: 96\nvocab: 500\n",
    )
    write(here / "it's/parallelism/fsdp.yaml", "# @package recipe\nzero: [2, 3]\n")
    write(here / "it's/budget/short.yaml", "# @package _global_\nsearch:\n  trials: 2\n")
    request = load("model=mine parallelism=fsdp budget=short", config_dir=here / "it's")
    assert request.problem.model.layers == 3
    assert (request.axes["zero"], request.search.trials) == ((2, 3), 2)
    assert request.problem.model.name == "mine"


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("model/mine.yaml", "layers: 3\nhiden: 64\n", "Did you mean model.hidden?"),
        ("model/mine.yaml", "_target_: os.system\n", "model._target_ is not a setting"),
        ("model/mine.yaml", "layers: [3\n", "mine.yaml"),
        ("model/tiny.yaml", "layers: 3\n", "name of a built-in preset"),
        ("memory/mine.yaml", "recompute: full\n", "# @package recipe"),
    ],
)
def test_a_bad_preset_is_explained(here, path, text, message):
    write(here / "conf" / path, text)
    with pytest.raises(BadInput) as raised:
        load(path.removesuffix(".yaml").replace("/", "="), config_dir=here / "conf")
    assert message in str(raised.value)


@pytest.mark.parametrize("name", find_presets(None)["model"])
def test_a_reduced_preset_is_small_and_has_every_part_of_the_whole(name):
    whole, small = (
        load(f"model={name} cluster=cpu model.reduced={flag}").problem.model
        for flag in ("false", "true")
    )
    assert small.parameters < 2_000_000
    assert small.name == f"{name}-reduced"

    def parts(model):
        windows = {bool(model.window_of(layer)) for layer in range(model.layers)}
        present = {key: bool(value) for key, value in vars(model).items()}
        return present, windows, model.routes_by_group, model.kv_heads < model.heads

    assert parts(small) == parts(whole)


def test_single_keys_apply_after_the_reduction_wherever_they_are_typed():
    request = load(
        "model=deepseek-v3 cluster=cpu model.experts=6 model.reduced=true model.layers=9"
    )
    model = request.problem.model
    assert (model.layers, model.hidden, model.experts) == (9, 128, 6)
    assert "6 experts do not fill model.expert_groups=4" in request.notes[0]


def test_a_users_preset_that_may_be_older_than_ours_takes_its_place(tmp_path):
    write(tmp_path / "parallelism" / "all.yaml", "# @package recipe\nzero: [2, 3]\n")
    axes = load("parallelism=all", config_dir=tmp_path).axes
    assert (axes["zero"], axes["pp_schedule"]) == ((2, 3), ())
    assert load("parallelism=all").axes["pp_schedule"] is None
