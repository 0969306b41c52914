"""`job.seq_len=max` and `recipe.micro_batch=max` give what planning every size would give."""

import json
import math

import pytest

from autotune.cli.main import main
from autotune.display.text.largest import largest_sections
from autotune.display.text.predictions import caveat_lines
from autotune.inputs.config.request import load_requests
from autotune.planning.largest import Largest
from autotune.planning.plan import plan
from autotune.planning.ranker import Ranker
from autotune.planning.size_search import last_that_fits, last_within_capacity
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput

QLORA = "model=llama3-8b cluster=rtx4090 job.adapter=qlora"
LENGTH = "job.seq_len=max"
MICRO_BATCH = "recipe.micro_batch=max"
TRL_CONFIG = """
max_length: 1024
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
gradient_checkpointing: true
use_peft: true
bf16: true
"""


def answer_to(settings: str) -> Largest:
    [answer] = plan(load_requests(settings.split())).largest
    return answer


def fits(settings: str) -> bool:
    """Return whether an ordinary plan with these settings has a safe recipe."""
    try:
        [request] = load_requests(settings.split())
        ranking = Ranker.for_plan(request).rank(request.problem, request.axes, 0.5)
    except BadInput:
        return False
    return ranking.best(SAFE) is not None


def typed(settings: dict) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def sizes_by_step(steps) -> dict:
    return {step.name: step.reach.size if step.reach else None for step in steps}


@pytest.mark.parametrize("capacity", [0.5, 3, 77, 640, 999.5, 5000])
@pytest.mark.parametrize("start", [1, 50, 1000])
def test_the_searches_find_the_last_size_from_any_start(capacity, start):
    sizes = range(1, 1001)
    expected = max((size for size in sizes if size <= capacity), default=None)
    shapes = [
        lambda size: 0.4 + 0.6 * size / capacity,
        lambda size: max(0.9, (size / capacity) ** 3),
        lambda size: 0.5 if size <= capacity else math.inf,
    ]
    for load_at in shapes:
        assert last_within_capacity(sizes, load_at, start) == expected
    assert last_that_fits(sizes, lambda size: size <= capacity, start) == expected


def test_a_linear_load_takes_four_estimates():
    asked = []

    def load_at(size):
        asked.append(size)
        return 0.3 + size / 100_001

    assert last_within_capacity(range(256, 2**24, 256), load_at, 4096) == 69_888
    assert len(asked) == 4


def test_the_plan_is_the_ordinary_one_at_the_longest_length(capsys):
    assert main(["plan", *QLORA.split(), LENGTH, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    [answer] = document["largest"]
    assert (answer["key"], answer["limit"]) == ("job.seq_len", "memory")
    assert document["ranked"][0]["job"]["seq_len"] == answer["value"]
    assert answer["next_value"] == answer["value"] + 256

    again = plan(load_requests([*QLORA.split(), f"job.seq_len={answer['value']}"]))
    assert again.answers[0].to_json() == answer["best"]
    assert answer["best"]["fit"] == "fits"
    assert not fits(f"{QLORA} job.seq_len={answer['next_value']}")


@pytest.mark.heavy
def test_each_step_reaches_what_a_plan_with_its_settings_does():
    lora = "model=llama3-8b cluster=rtx4090 job.adapter=lora"
    answer = answer_to(f"{lora} {LENGTH}")
    pins = {
        "plain": "recipe.recompute=none recipe.fused_loss=false recipe.offload=none",
        "checkpointing": "recipe.fused_loss=false recipe.offload=none",
        "chunked_loss": "recipe.offload=none",
        "offload": "",
    }
    assert [step.name for step in answer.steps] == list(pins)
    assert answer.steps[-1].reach == answer.reach
    learning = {step.name: step.changes_learning for step in answer.further}
    assert learning == {"qlora": True, "more_devices": False}
    for step in (*answer.steps, *answer.further):
        settings = f"{lora} {pins.get(step.name, '')} {typed(step.settings)}"
        assert fits(f"{settings} job.seq_len={step.reach.size}"), step.name
        assert not fits(f"{settings} job.seq_len={step.reach.next_size}"), step.name


@pytest.mark.parametrize(
    "settings",
    [
        f"{QLORA} memory=none",
        f"{QLORA} recipe.offload=none recipe.fused_loss=false recipe.micro_batch=4",
        pytest.param(
            "model=llama3-8b cluster=a100-40gb job.global_batch=8 memory=none parallelism=data",
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_a_short_length_is_the_last_of_all_that_fit(settings):
    [request] = load_requests([*settings.split(), LENGTH])

    def is_safe(seq_len):
        sized = request.with_settings({"job.seq_len": seq_len})
        return Ranker.for_plan(sized).rank(sized.problem, sized.axes, 0.5).best(SAFE)

    expected = max(filter(is_safe, range(64, 3072, 64)))
    assert answer_to(f"{settings} {LENGTH}").value == expected


@pytest.mark.heavy
@pytest.mark.parametrize(
    "settings",
    [
        "model=llama3-8b cluster=h100 cluster.devices=6",
        "model=llama3-70b cluster=h100 cluster.devices=32 framework=megatron job.global_batch=64",
        "model=qwen3-30b-a3b cluster=h100 cluster.devices=16 framework=megatron",
        "model=qwen3-8b cluster=a100-80gb job.adapter=lora job.task=dpo framework=trl",
    ],
)
def test_no_longer_length_fits_on_several_devices(settings):
    reach = answer_to(f"{settings} {LENGTH}").reach
    assert fits(f"{settings} job.seq_len={reach.size}")
    for steps in (1, 2, 32):
        longer = reach.size + steps * (reach.next_size - reach.size)
        assert not fits(f"{settings} job.seq_len={longer}")


@pytest.mark.heavy
def test_each_step_of_a_full_fine_tuning_is_the_last_length_that_a_plan_fits():
    full = "model=llama3-8b cluster=h100 cluster.devices=2 framework=transformers"
    answer = answer_to(f"{full} {LENGTH}")
    steps = {step.name: step for step in (*answer.steps[2:], *answer.further)}
    assert list(steps) == ["chunked_loss", "offload", "lora", "qlora", "more_devices"]
    for name, step in steps.items():
        pin = "recipe.offload=none" if name == "chunked_loss" else ""
        settings = f"{full} {pin} {typed(step.settings)}"
        assert fits(f"{settings} job.seq_len={step.reach.size}"), name
        assert not fits(f"{settings} job.seq_len={step.reach.next_size}"), name
    on_device = answer_to(f"{full} job.adapter=qlora recipe.offload=none {LENGTH}")
    assert steps["qlora"].without_offload == on_device.value


@pytest.mark.parametrize(
    "settings",
    [
        f"{QLORA} framework=trl",
        pytest.param(f"{QLORA} cluster.devices=2 framework=axolotl", marks=pytest.mark.heavy),
    ],
)
def test_a_tools_activation_offloading_is_a_step_that_a_plan_confirms(settings):
    answer = answer_to(f"{settings} {LENGTH}")
    step = answer.further[0]
    assert step.name == "activation_offload"
    assert "activation_offloading=true" in step.reach.best.name
    assert step.reach.size > answer.value
    assert answer_to(f"{settings} {typed(step.settings)} {LENGTH}").value == step.reach.size


@pytest.mark.parametrize("settings", ["framework=transformers", "framework=trl job.task=grpo"])
def test_activation_offloading_is_refused_where_no_trainer_has_it(settings, capsys):
    assert main(["plan", *f"{QLORA} {settings} recipe.offload=activations".split()]) == 2
    assert "recipe.offload=activations is illegal" in capsys.readouterr().err


def test_the_answer_says_what_fsdp_needs_and_why_more_devices_do_not_help():
    result = plan(load_requests([*QLORA.split(), "framework=trl", LENGTH]))
    [section] = largest_sections(result)
    rows, lines = {row[0]: row[-1] for row in section.table.rows}, dict(section.lines)
    assert rows["+ offload"] == "fsdp=full_shard, fsdp_config.cpu_offload=true"
    launch = dict(caveat_lines(result.answers))["Launch"]
    assert "torchrun" in launch
    assert "bnb_4bit_quant_storage" in launch
    assert lines["No gain"].startswith("2 devices: each device holds as many activations")
    assert lines["Bound by"].startswith("memory")


def test_a_small_host_is_named_as_the_limit():
    words = [*QLORA.split(), "cluster.host_memory=16GiB", "recipe.offload=activations", LENGTH]
    [section] = largest_sections(plan(load_requests(words)))
    assert dict(section.lines)["Bound by"].startswith("the host's memory of 16.00 GiB")


@pytest.mark.heavy
@pytest.mark.parametrize(("positions", "is_beyond"), [(2048, True), (2**24, False)])
def test_the_caution_has_the_context_that_the_config_states(positions, is_beyond, tmp_path):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8}
    config = {"model_type": "llama", "max_position_embeddings": positions, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = plan(load_requests([f"model={tmp_path}", "cluster=rtx4090", "memory=none", LENGTH]))
    assert result.largest[0].value > 8192
    [section] = largest_sections(result)
    caution = dict(section.lines).get("Caution")
    if is_beyond:
        assert "has max_position_embeddings=2048" in caution
    else:
        assert caution is None


def test_the_default_batch_does_not_cap_the_micro_batch():
    settings = f"{QLORA} recipe.offload=none job.seq_len=2048"
    answer = answer_to(f"{settings} {MICRO_BATCH}")
    fitting = [
        size
        for size in range(1, 20)
        if fits(f"{settings} recipe.micro_batch={size} job.global_batch={2 * size}")
    ]
    assert 8 < answer.value == max(fitting) < 19
    assert answer.request.problem.job.global_batch == 2 * answer.value
    assert answer.fastest.recipe.micro_batch < answer.value
    assert answer.fastest.tokens_per_s > answer.best.tokens_per_s


@pytest.mark.parametrize(
    ("batch", "expected", "limit"), [(6, 6, "global_batch"), (50, 10, "memory")]
)
def test_a_stated_batch_is_kept(batch, expected, limit):
    settings = f"{QLORA} recipe.offload=none job.seq_len=2048 {MICRO_BATCH}"
    answer = answer_to(f"{settings} job.global_batch={batch}")
    assert (answer.value, answer.reach.limit) == (expected, limit)
    assert answer.request.problem.job.global_batch == batch
    assert sizes_by_step(answer.further)["other_global_batch"] == answer_to(settings).value


@pytest.mark.parametrize(
    ("settings", "expected", "limit"),
    [
        ("model=gpt2 cluster=rtx4090", 1024, "positions"),
        (f"{QLORA} job.lengths=600,5001", 5001, "data"),
    ],
)
def test_a_length_stops_at_the_positions_or_the_data(settings, expected, limit):
    answer = answer_to(f"{settings} {LENGTH}")
    assert (answer.value, answer.reach.limit, answer.further) == (expected, limit, [])


def test_packed_rows_may_be_longer_than_any_sequence():
    assert answer_to(f"{QLORA} job.lengths=600,5001 job.packing=true {LENGTH}").value > 50_000


def test_a_length_holds_the_prompt():
    settings = "model=llama3-8b cluster=h100 cluster.devices=1 job.adapter=lora job.task=grpo"
    job = answer_to(f"{settings} job.prompt_len=9000 {LENGTH}").best.problem.job
    assert job.seq_len > job.prompt_len == 9000


def test_a_default_batch_that_leaves_no_export_is_named_as_the_limit():
    answer = answer_to(f"model=llama3-8b cluster=h100 cluster.devices=1024 framework=trl {LENGTH}")
    assert (answer.value, answer.reach.limit) == (2**24 // 1024, "rules")
    [step] = answer.further
    assert step.settings == {"job.global_batch": 1024}
    assert step.reach.size > answer.value


def test_techniques_that_are_pinned_off_are_further_steps():
    answer = answer_to(f"{QLORA} memory=none {LENGTH}")
    assert [step.name for step in answer.steps] == ["plain"]
    further = sizes_by_step(answer.further)
    assert list(further) == ["checkpointing", "chunked_loss", "offload", "more_devices"]
    assert min(further.values()) > answer.value


def test_a_command_gets_its_own_reach_and_its_own_key(tmp_path, capsys):
    config = tmp_path / "sft.yaml"
    config.write_text(TRL_CONFIG)
    words = ["plan", "model=llama3-8b", "cluster=h100", "cluster.devices=1", LENGTH]
    command = ["--", "trl", "sft", "--config", str(config)]
    assert main([*words, "--json", *command]) == 0
    [answer] = json.loads(capsys.readouterr().out)["largest"]
    yours = answer["steps"][0]
    assert yours["step"] == "yours"
    assert yours["best"]["recipe"]["micro_batch"] == 2
    assert yours["value"] < answer["value"]
    assert main([*words, *command]) == 0
    assert f"max_length={answer['value']} fits" in capsys.readouterr().out


@pytest.mark.heavy
def test_each_of_a_list_gets_its_own_answer():
    settings = f"model=llama3-8b cluster=rtx4090 recipe.offload=none {LENGTH}"
    result = plan(load_requests([*settings.split(), "job.adapter=none,lora,qlora"]))
    alone = [answer_to(f"{settings} job.adapter={name}").value for name in ("lora", "qlora")]
    assert [answer.value for answer in result.largest] == alone
    assert "not even job.seq_len=64 fits" in result.clusters[0].problem
    [section] = largest_sections(result)
    assert section.table.rows[-1][:2] == ("1 x rtx4090 job.adapter=full", "none")


def test_the_next_command_has_the_number(capsys):
    assert main(["plan", *QLORA.split(), "memory=none", "job.seq_len=512", MICRO_BATCH]) == 0
    output = capsys.readouterr().out
    assert "a micro-batch of 4 fits" in output
    assert "job.global_batch=8 " in output.split("Next:")[1]
    assert "=max" not in output


@pytest.mark.heavy
def test_nothing_fitting_at_the_smallest_size_gives_the_usual_advice(capsys):
    assert main(["plan", "model=llama3-8b", "cluster=rtx4090", LENGTH]) == 3
    error = " ".join(capsys.readouterr().err.split())
    assert "not even job.seq_len=64 fits safely" in error
    assert "job.adapter=lora" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"plan {LENGTH} {MICRO_BATCH}", "compete for the same memory"),
        (f"plan {LENGTH} cluster.devices=min", "each need the other's number"),
        (f"plan {LENGTH} search.min_fit_probability=0", "any size counts as fitting"),
        (f"plan {LENGTH} recipe.tp=5", "recipe.tp=5 is illegal"),
        ("plan recipe.micro_batch=1,max", "has max in a list"),
        ("plan job.global_batch=max", "use recipe.micro_batch=max"),
        (f"explain {LENGTH}", "is a question for `autotune plan`"),
        (f"export {MICRO_BATCH}", "is a question for `autotune plan`"),
        (f"shape {LENGTH}", "is a question for `autotune plan`"),
    ],
)
def test_what_has_no_answer_is_refused(arguments, message, capsys):
    assert main([*arguments.split(), *QLORA.split()]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
