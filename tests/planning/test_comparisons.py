"""A list on a `job` key or on a cluster's figure gives what a plan of each value alone gives."""

import csv
import shlex
from pathlib import Path

import pytest

from autotune.cli.main import main
from autotune.display.text.questions import question_sections
from autotune.display.text.row_names import fewest_sentences, row_name
from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.request import load_request
from autotune.inputs.tables.problem_columns import problem_columns
from autotune.planning.plan import plan
from autotune.schema.errors import BadInput, NothingFits
from autotune.schema.units import GIB
from support.own_data import words, write_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_CARD = "model=llama3-8b cluster=rtx4090"
ONE_H100 = "model=llama3-8b cluster=h100 cluster.devices=1"
# With the layout pinned, a plan of many devices is quick.
PINNED = "model=llama3-8b cluster=h100 recipe.tp=1 recipe.pp=1 recipe.cp=1 recipe.zero=3"
TRL = ["trl", "sft", "--max_length", "512", "--use_peft", "true", "--lora_r", "8"]


def planned(settings, command=None):
    return plan(load_plan_requests(settings.split(), command, None))


def section_of(settings, command=None):
    return question_sections(planned(settings, command), settings.split(), command or ())[0]


def verdict_of(section):
    return dict(section.lines)["Verdict"]


def speeds(result):
    return [entry.ranked[0].tokens_per_s for entry in result.clusters]


def test_each_job_is_planned_as_it_is_alone_and_one_that_fails_keeps_its_row():
    document = planned(f"{ONE_CARD} job.adapter=lora,qlora,full,lroa").to_json()
    lora, qlora, full, typo = document["clusters"]
    for entry in (lora, qlora):
        alone = planned(f"{ONE_CARD} job.adapter={entry['job']['adapter']}")
        marks = {"compared": {"job.adapter": entry["job"]["adapter"]}, "hypothetical": False}
        assert entry["best"] == alone.answers[0].to_json() | marks
        assert entry["best"] in document["ranked"]
    assert full["job"] == {"seq_len": 4096, "global_batch": 8, "adapter": "none", "task": "lm"}
    assert (full["best"], full["problem"]) == (None, "nothing fits")
    assert typo["job"]["adapter"] == "lroa"
    assert "job.adapter=lroa is not valid" in typo["problem"]
    ranked = [(one["compared"], one["job"]["adapter"]) for one in document["ranked"]]
    assert ranked == [({"job.adapter": name}, name) for name in ("qlora", "lora")]


def test_lists_are_crossed_with_each_other_and_with_clusters():
    result = planned("model=gpt2 cluster=t4,l4 cluster.devices=1 job.seq_len=[512,1k,512]")
    assert [row_name(result, entry) for entry in result.clusters] == [
        f"seq_len={length} on 1 x {device}" for length in (512, "1k") for device in ("t4", "l4")
    ]
    assert [entry.request.problem.job.seq_len for entry in result.clusters] == [512] * 2 + [
        1024
    ] * 2


def test_full_is_no_adapter_and_a_list_of_targets_is_one_value():
    assert load_request(["model=gpt2", "job.adapter=Full"]).problem.job.adapter == "none"
    words = [*ONE_CARD.split(), "job.adapter=lora", "job.lora_targets=q_proj,v_proj"]
    [request] = load_plan_requests([*words, "job.seq_len=[512]"], None, None)
    job = request.problem.job
    assert (job.lora_targets, job.seq_len, request.compared) == (("query", "value"), 512, ())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("job.seq_len=8,192", r"as job.seq_len=8192\..* job.seq_len=\[8,192\]"),
        ("job.seq_len=2048,4096", r"job.seq_len=\[2048,4096\].*without commas"),
        ("job.learning_rate=1e-4,2e-4", "needs brackets"),
        ("cluster.link_gb_per_s=100,200", "is ambiguous"),
        ("cluster.memory=40,80", "such as cluster.memory=40GiB,80GiB"),
        ("job.seq_len=[]", "has no values"),
        ("job.seq_len=[[1],[2]]", "plain values"),
        ("job.seed=range(11) job.adapter=lora,qlora,full", "33 combinations"),
        ("job.adapter=a,b", "job.adapter=a is not valid"),
        ("cluster.link_busbw_gb_per_s=9 cluster.link_gb_per_s=[8,32]", "takes its place"),
    ],
)
def test_a_list_that_cannot_be_compared_is_refused(setting, message):
    with pytest.raises(BadInput, match=message):
        planned(f"{ONE_CARD} {setting}")


@pytest.mark.parametrize("rest", [ONE_CARD.split(), ["--", *TRL]], ids=["settings", "command"])
def test_a_sweep_refuses_a_list_before_it_runs_anything(here, capsys, rest):
    assert main(["sweep", "job.adapter=lora,qlora", *rest]) == 2
    assert "Compare them with `autotune plan`" in capsys.readouterr().err
    assert not (here / "sweeps").exists()


@pytest.mark.heavy
def test_the_error_names_its_job_if_none_fits():
    with pytest.raises(NothingFits, match=r"With job.seq_len=512: Nothing fits"):
        planned(f"{ONE_CARD} job.seq_len=[512,1024]")


def test_packing_is_judged_on_real_tokens():
    settings = f"{ONE_H100} job.adapter=lora job.lengths=600,4096 job.packing=false,true"
    padded, packed = (entry.ranked[0] for entry in planned(settings).clusters)
    for estimate, tokens_per_row in ((padded, 600), (packed, 4096)):
        tokens = estimate.tokens_per_s * estimate.prediction.step_time_s
        assert tokens == pytest.approx(8 * tokens_per_row, rel=0.01)
    assert "take job.packing=true" in verdict_of(section_of(settings))


def test_a_small_lead_does_not_win_qlora_the_verdict():
    settings = (
        "model=qwen3-8b cluster=g5.12xlarge job.task=dpo job.tokens=1e8 job.adapter=lora,qlora,full"
    )
    section = section_of(settings)
    lines = dict(section.lines)
    assert lines["Fastest"].startswith("QLoRA, but too close")
    assert lines["Verdict"].startswith("take LoRA. It has 92% of the speed of QLoRA")
    assert "is not predicted" in lines["Quality"]
    assert "hours" in section.table.headers
    assert section.table.rows[2][-1].startswith("nothing fits: it would with cluster.memory=")
    assert [shlex.split(command)[-1] for _, command in section.next_commands] == [
        "job.adapter=lora",
        "job.adapter=full",
    ]


@pytest.mark.parametrize(
    ("job", "key"),
    [
        (ONE_CARD, "cluster.host_memory"),
        (f"{ONE_CARD} recipe.offload=none", "cluster.memory"),
    ],
)
def test_a_job_that_does_not_fit_names_a_memory_with_which_it_does(job, key):
    _, full = planned(f"{job} job.adapter=qlora,full").to_json()["clusters"]
    assert full["would_fit_with"].startswith(f"{key}=")
    assert planned(f"{job} {full['would_fit_with']}").clusters[0].fits_safely


@pytest.mark.heavy
def test_a_length_does_not_win_by_cutting_the_dataset(here):
    # At four bytes a token, one example in four has 900 tokens and the others have 100.
    write_jsonl("data.jsonl", [{"text": words(count)} for count in [200, 200, 200, 1800] * 8])
    settings = (
        f"{ONE_CARD} job.adapter=lora framework=trl job.dataset=data.jsonl job.tokenizer=estimate "
        "job.seq_len=[128,1024]"
    )
    result = planned(settings)
    assert result.fastest.winner.problem.job.seq_len == 128
    assert result.recommended.compared == {"job.seq_len": 1024}
    verdict = verdict_of(question_sections(result, [], [])[0])
    assert verdict.endswith("max_length=128 is faster, but cuts 25% of the examples.")


@pytest.mark.heavy
@pytest.mark.parametrize("listed", ["cluster=rtx4090,l4", "cluster=l4 job.lora_rank=[8,64]"])
def test_no_row_is_called_the_fastest_among_different_lengths(listed):
    result = planned(
        f"model=qwen3-0.6b {listed} cluster.devices=1 job.adapter=lora job.seq_len=max"
    )
    sections = question_sections(result, [], [])
    assert not {"Fastest", "Verdict"} & {name for one in sections for name, _ in one.lines}


@pytest.mark.heavy
def test_the_error_names_its_offer_and_the_rows_left_out_if_none_fits(here):
    (here / "offers.csv").write_text("GPU,$/hr\nT4,0.2\nRTX 4090,0.3\nZorg 9,1\n")
    message = r"(?s)No offer in offers.csv .* 1 x rtx4090, from line 3.*Left out: line 4, Zorg 9"
    with pytest.raises(NothingFits, match=message):
        planned("model=llama3-70b framework=trl cluster.devices=1 plan.prices=offers.csv")


def test_memory_is_not_called_enough_while_it_is_still_the_limit():
    job = "model=qwen3-8b cluster=l40s job.adapter=lora framework=trl"
    verdict = verdict_of(section_of(f"{job} cluster.memory=24GiB,48GiB"))
    assert "is enough" not in verdict
    assert "memory is still the limit at 48GiB" in verdict
    listed, larger = speeds(planned(f"{job} cluster.memory=48GiB,64GiB"))
    assert larger > 1.2 * listed


def test_only_the_clusters_very_figure_is_called_as_it_is():
    section = section_of(f"{ONE_H100} job.adapter=lora cluster.memory=81559MiB,80GiB,96GiB")
    assert [row[1] for row in section.table.rows] == ["as it is", "within 1%", "hypothetical"]


def test_pack_or_pad_without_lengths_asks_for_them():
    verdict = verdict_of(section_of(f"{ONE_H100} job.adapter=lora job.packing=false,true"))
    assert "needs job.lengths or job.dataset" in verdict


def test_dora_is_not_taken_to_learn_better_than_lora():
    result = planned(f"{ONE_H100} framework=axolotl job.adapter=dora,lora")
    dora, lora = speeds(result)
    assert 0.9 * lora < dora < lora
    assert result.recommended.compared == {"job.adapter": "lora"}


def test_jobs_of_equal_speed_have_no_winner():
    settings = f"{ONE_CARD} job.adapter=lora job.seed=[1,2]"
    assert planned(settings).to_json()["fastest"] == {"index": 0, "too_close_to_call": [1]}
    assert "equally fast" in verdict_of(section_of(settings))


def test_the_jobs_of_a_command_compare():
    settings = "model=qwen3-0.6b cluster=l4 job.adapter=lora,full"
    lora, full = planned(settings, TRL).clusters
    assert lora.request.problem.job.lora_rank == 8
    assert full.yours.prediction.peak_bytes > lora.yours.prediction.peak_bytes + 4 * GIB
    assert section_of(settings, TRL).next_commands[0][1].endswith(f"-- {shlex.join(TRL)}")


def test_each_job_has_its_own_fewest_devices():
    result = planned(f"{PINNED} cluster.devices=min recipe.offload=none job.adapter=lora,full")
    lora, full = fewest_sentences(result)
    assert lora.startswith("with job.adapter=lora, 1 x h100 is the fewest")
    assert full.startswith("with job.adapter=full, 2 x h100 is the fewest")


def test_a_what_if_is_in_order_and_finds_where_more_stops_helping():
    settings = f"{ONE_H100} job.adapter=lora cluster.memory=2TiB,24GiB,1TiB,80GiB"
    result = planned(settings)
    [what_if] = result.what_ifs
    assert [row_name(result, entry) for entry in what_if.entries] == [
        "memory=24GiB (hypothetical)",
        "memory=80GiB",
        "memory=1TiB (hypothetical)",
        "memory=2TiB (hypothetical)",
    ]
    least, own, large, largest = (entry.ranked[0].tokens_per_s for entry in what_if.entries)
    assert 1.02 * least < own <= large == largest
    [document] = result.to_json()["what_if"]
    assert document["own"] == 81559 * 2**20
    assert document["recipe_changes_at"][0] == 80 * GIB
    assert document["enough"] == (80 if 1.02 * own >= large else 1024) * GIB
    assert "is enough" in verdict_of(section_of(settings))


@pytest.mark.parametrize(
    "settings",
    [
        f"{ONE_H100} job.adapter=lora cluster.memory_gb_per_s=[1000,8000]",
        f"{ONE_H100} job.adapter=lora cluster.bf16_tflops=[500,2000]",
        f"{PINNED} cluster.link_gb_per_s=[10,450]",
        f"{PINNED} cluster.devices=16 cluster.nic_gbps_per_node=[50,3200]",
        f"{PINNED} cluster.devices=16 cluster.nic_gbps_per_node=50 cluster.link_domain=[8,16]",
        f"{ONE_H100} cluster.host_link_gb_per_s=[8,450]",
        f"{ONE_H100} cluster.host_memory=64GiB cluster.host_tiers.cxl.capacity=1TiB "
        "cluster.host_tiers.cxl.gb_per_s=[10,100]",
    ],
    ids=lambda settings: settings.split()[-1],
)
def test_each_figure_moves_the_speed(settings):
    result = planned(settings)
    low, high = speeds(result)
    assert high > 1.1 * low
    assert "more still helps" in verdict_of(question_sections(result, [], [])[0])


def test_a_figure_that_the_job_does_not_use_says_why():
    section = section_of(f"{ONE_H100} job.adapter=lora cluster.nic_gbps_per_node=[100,3200]")
    assert verdict_of(section).startswith("cluster.nic_gbps_per_node=100 is enough")
    assert "on one node" in verdict_of(section)


def test_history_is_read_as_runs_on_the_real_cluster(here):
    job = f"{ONE_H100} job.adapter=lora recipe.micro_batch=1 recipe.compile=false"
    best = planned(job).answers[0]
    prior = best.tokens_per_s
    run = problem_columns(best.problem) | {
        "micro_batch": 1,
        "precision": "bf16",
        "tokens_per_s_per_device": 0.7 * prior,
    }
    with (here / "runs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([run.keys(), run.values()])
    [corrected] = speeds(planned(f"{job} search.history=runs.csv"))
    own, doubled = speeds(planned(f"{job} search.history=runs.csv cluster.bf16_tflops=[989,1978]"))
    assert own == pytest.approx(corrected)
    assert own < 0.9 * prior
    prior_own, prior_doubled = speeds(planned(f"{job} cluster.bf16_tflops=[989,1978]"))
    # Read as a run on the faster device, it would hold both rows to its own speed.
    assert prior_doubled / prior_own > 1.2
    assert doubled / own == pytest.approx(prior_doubled / prior_own, rel=0.1)


@pytest.mark.heavy
def test_the_hypothetical_clusters_are_marked_and_come_near_an_h100_node():
    files = ",".join(str(EXAMPLES / f"hardware/{name}.yaml") for name in ("lite-gpu", "fenghuang"))
    result = planned(f"model=llama3-8b cluster=h100,{files}")
    h100, dies, pooled = result.clusters
    assert [one["hypothetical"] for one in result.to_json()["clusters"]] == [False, True, True]
    for figure in ("bf16_tflops", "compute_units", "memory_bytes", "memory_gb_per_s"):
        quarter = getattr(h100.cluster, figure) / 4
        assert getattr(dies.cluster, figure) == pytest.approx(quarter, rel=1e-3)
    assert pooled.ranked[0].host_bytes > 0
    node, *others = speeds(result)
    assert all(0.7 * node < speed < 1.2 * node for speed in others)


def test_a_row_is_named_in_the_tools_keys():
    result = planned(f"{ONE_H100} framework=axolotl job.adapter=lora,qlora job.seq_len=1k,2k")
    assert row_name(result, result.clusters[1]) == "LoRA sequence_len=2048"
