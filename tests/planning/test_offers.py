"""`plan.prices`, from the command line. Every price here is made up."""

import json
import shlex

import pytest

from support.commands import in_process

JOB = ["model=qwen3-8b", "job.adapter=lora", "parallelism=none", "recipe.offload=none"]
WHOLE_JOB = [*JOB, "job.tokens=200M"]
TABLE = """GPU,Provider,$/hr
H100 SXM,Acme,2
H100 SXM,Bolt,2.1
8x H100,Acme,24
RTX 4090,Bolt,0.25
T4,Bolt,0.01
A100,Bolt,0.01
"""


@pytest.fixture
def plan(tmp_path):
    def plan(table, *words, status=0, command="plan"):
        (tmp_path / "offers.csv").write_text(table)
        return in_process(command, "plan.prices=offers.csv", *words, cwd=tmp_path, status=status)

    return plan


def document(done):
    return json.loads(done.stdout)


def by_line(offers):
    return {quote["line"]: quote for quote in offers["ranked"]}


def text(done):
    return " ".join(done.stdout.split())


def test_offers_are_ranked_by_the_cost_of_one_job(plan):
    done = plan(TABLE, *WHOLE_JOB, "--json")
    result = document(done)
    offers = result["offers"]
    quotes = by_line(offers)
    assert list(quotes) == [5, 2, 3, 4]
    assert [quote["price_per_hour"] for quote in quotes.values()] == [0.25, 2, 2.1, 24]
    assert {entry["job"]["global_batch"] for entry in result["ranked"]} == {64}
    assert [line for line in quotes if quotes[line]["worth_considering"]] == [5, 2, 4]
    assert quotes[5]["cheapest"]
    assert quotes[4]["fastest"]

    for quote in offers["ranked"]:
        [entry] = [entry for entry in result["ranked"] if entry["cluster"] == quote["cluster"]]
        assert quote["cost"] == pytest.approx(entry["cost"])
        assert quote["hours"] == pytest.approx(24 * entry["days"])
        assert quote["cost_interval"][0] < quote["cost"] < quote["cost_interval"][1]
    assert result["ranked"][result["cheapest"]["index"]]["cluster"] == quotes[5]["cluster"]

    reasons = {row["line"]: row["reason"] for row in offers["left_out"]}
    assert reasons.keys() == {6, 7}
    assert reasons[6].startswith("Nothing fits on 1 or 2 or 4 x t4")
    assert done.stderr == ""


def test_the_next_command_gives_the_same_cost_on_the_winner_alone(plan):
    done = plan(TABLE, *WHOLE_JOB)
    assert "One price for all the row's devices: line 4 (8 at $3.00)" in text(done)
    assert "Out: line 6, T4: Nothing fits" in text(done)
    assert "plan.prices=offers.csv" in done.stdout.splitlines()[-1]
    assert done.stdout.endswith(" cluster.devices=min\n")
    command = next(line for line in done.stdout.splitlines() if "cluster=rtx4090" in line)
    best = document(in_process(*shlex.split(command)[1:], "--json"))["ranked"][0]
    assert f"Rent: 1 x rtx4090 (Bolt): about ${best['cost']:.2f}" in text(done)


def test_only_other_hardware_can_be_too_close_to_call(plan):
    table = "H100,2\nH100,2.1\nH200,2.3\n"
    quotes = by_line(document(plan(table, *WHOLE_JOB, "--json"))["offers"])
    assert [quotes[line]["close_in_cost"] for line in (1, 2, 3)] == [False, False, True]


def test_a_borderline_offer_wins_only_if_the_risk_is_asked_for(plan):
    table = "L40S,0.01\nH100,2\n"
    recipe = ["recipe.micro_batch=1", "recipe.recompute=none", "recipe.fused_loss=false"]
    job = ["model=qwen3-8b", "job.adapter=lora", "recipe.offload=none", *recipe, "--json"]
    safe = document(plan(table, *job))
    assert list(by_line(safe["offers"])) == [2]
    assert "only borderline on 1 x l40s" in safe["offers"]["left_out"][0]["reason"]
    assert safe["ranked"][safe["cheapest"]["index"]]["cluster"]["device"] == "h100"
    risky = document(plan(table, *job, "search.min_fit_probability=0.5"))["offers"]["ranked"][0]
    assert risky["line"] == 1
    assert 0.5 <= risky["fit_probability"] < 0.9


def test_without_tokens_it_ranks_a_billion_and_says_what_to_add(plan):
    result = document(plan("H100,2\n", *JOB, "--json"))
    [quote] = result["offers"]["ranked"]
    assert quote["cost"] == pytest.approx(result["ranked"][0]["cost_per_billion_tokens"])
    assert "each billion tokens for the whole job, add job.tokens=" in text(plan("H100,2\n", *JOB))


def test_a_deadline_chooses_the_cheapest_that_meets_it(plan):
    done = plan("RTX 4090,0.25\nH100,2\n", *WHOLE_JOB, "job.days=0.5")
    assert "Cheapest: 1 x rtx4090" in text(done)
    assert "Rent: 1 x h100" in text(done)


def test_sizes_rent_whole_rows(plan):
    table = "H100,2\n4x H200,12\np5.48xlarge,40\n"
    offers = document(plan(table, *WHOLE_JOB, "cluster.devices=2,8", "--json"))["offers"]
    rented = {(q["line"], q["cluster"]["devices"], q["price_per_hour"]) for q in offers["ranked"]}
    assert rented == {(1, 2, 4), (1, 8, 16), (2, 4, 12), (2, 8, 24), (3, 8, 40)}
    assert len(offers["ranked"]) == 5
    assert "cluster.devices=2 becomes 4 on line 2, 8 on line 3" in offers["remarks"][0]


def test_the_fewest_devices_are_whole_instances_with_one_batch(plan):
    words = ["model=qwen3-8b", "job.adapter=lora", "recipe.offload=none", "cluster.devices=min"]
    result = document(plan("H100,2\np5.48xlarge,40\n", *words, "--json"))
    quotes = by_line(result["offers"])
    assert [quotes[line]["cluster"]["devices"] for line in (1, 2)] == [1, 8]
    assert {entry["job"]["global_batch"] for entry in result["ranked"]} == {64}


def test_the_default_batch_suits_every_count_and_a_stated_one_is_kept(plan):
    table = "3x H100,6\n8x H200,24\n"
    result = document(plan(table, *WHOLE_JOB, "--json"))
    assert [entry["job"]["global_batch"] for entry in result["ranked"]] == [72, 72]
    offers = document(plan(table, *WHOLE_JOB, "job.global_batch=64", "--json"))["offers"]
    assert list(by_line(offers)) == [2]
    assert "global_batch" in offers["left_out"][0]["reason"]


def test_one_rented_device_has_only_its_share_of_the_host(plan):
    words = ["model=llama3-70b", "job.seq_len=1024", "job.global_batch=1", "recipe.compile=false"]
    words.append("cluster.devices=1")
    table = "H100,2\n8x B300,60\n"
    assert 1 not in by_line(document(plan(table, *words, "--json"))["offers"])
    done = plan("H100,2\n", *words, "cluster.host_memory=2TiB")
    assert "Offload: check that a node has up to" in text(done)


def test_each_job_of_a_list_has_its_own_ranking(plan):
    words = [*WHOLE_JOB, "job.adapter=lora,qlora"]
    table = "H100,2\nRTX 4080,0.1\n"
    offers = document(plan(table, *words, "--json"))["offers"]
    winners = {q["compared"]["job.adapter"]: q["line"] for q in offers["ranked"] if q["cheapest"]}
    assert winners == {"lora": 1, "qlora": 2}
    assert "with job.adapter=qlora, 1 x rtx4080: about" in text(plan(table, *words))


def test_a_command_keeps_its_batch_on_an_instance_with_more_devices(plan):
    flags = "--use_peft --bf16 --per_device_train_batch_size 2 --gradient_accumulation_steps 4"
    command = ["--", "trl", "sft", "--num_processes", "2", *flags.split()]
    result = document(plan("H100,2\np5.48xlarge,40\n", "model=qwen3-8b", "--json", *command))
    quotes = by_line(result["offers"])
    assert [quotes[line]["cluster"]["devices"] for line in (1, 2)] == [2, 8]
    assert {entry["job"]["global_batch"] for entry in result["ranked"]} == {16}


def test_the_plans_cheapest_is_the_cheapest_offer_with_its_checkpoints(plan):
    words = [*JOB, "job.tokens=20M", "cluster.checkpoint_s=120", "--json"]
    result = document(plan("H100,2\n8x H100,15\n", *words))
    by_steps_alone = min(result["ranked"], key=lambda entry: entry["cost_per_billion_tokens"])
    assert by_steps_alone["cluster"]["devices"] == 8
    assert result["offers"]["ranked"][0]["cluster"]["devices"] == 1
    assert result["ranked"][result["cheapest"]["index"]]["cluster"]["devices"] == 1


def test_a_model_too_large_for_one_device_gets_several_of_it(plan):
    words = ["model=llama3-70b", "framework=trl", "job.adapter=lora", "recipe.offload=none"]
    offers = document(plan("H100,2\nB300,6\n", *words, "job.tokens=200M", "--json"))["offers"]
    rented = {(q["line"], q["cluster"]["devices"], q["price_per_hour"]) for q in offers["ranked"]}
    assert rented == {(1, 4, 8), (2, 1, 6)}


def test_a_faster_offer_at_about_the_same_cost_is_the_one_to_rent(plan):
    done = plan("H100,2\n", *WHOLE_JOB, "cluster.devices=1,2")
    assert "Cheapest: 1 x h100" in text(done)
    assert "Rent: 2 x h100: about" in text(done)
    assert "faster than the cheapest for under 2% more" in text(done)


def test_the_advice_says_what_it_took_a_rows_price_to_pay_for(plan):
    assert "Rent: 8 x h100, if $2.49 an hour pays for all 8: " in text(
        plan("GPU,Count,$/hr\nH100,8,2.49\n", *WHOLE_JOB)
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*JOB, "cluster=h100"], "cluster=h100 cannot stand beside plan.prices"),
        ([*JOB, "cluster.price_per_device_hour=1"], "cannot be set for all of plan.prices"),
        ([*JOB, "job.seq_len=max"], "find the longest first with cluster=h100 "),
        ([*JOB, "cluster.devices=0"], "cluster.devices=0 must be"),
        ([*JOB, "job.lora_rank=0"], "error: job.lora_rank=0"),
        ([*JOB, "cluster.devices=range(1,300)"], "more than the 200"),
        ([], "needs a job to price"),
    ],
)
def test_settings_that_conflict_with_the_table_are_refused(plan, words, message):
    assert message in plan("H100,2\n", *words, status=2).stderr


@pytest.mark.parametrize("command", ["explain", "shape", "sweep"])
def test_other_commands_send_it_to_plan(plan, command):
    done = plan("H100,2\n", "model=qwen3-8b", command=command, status=2)
    assert "is a question for `autotune plan`" in done.stderr
