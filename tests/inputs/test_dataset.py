"""`job.dataset` is counted as a fine-tuning tool would count it, and decides the job."""

import gzip
import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import fmean

import datasets
import pandas as pd
import pytest
import yaml

from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.datasets import process, rows
from autotune.inputs.datasets.counting import count_tokens
from autotune.schema.dataset import DatasetLengths, round_length
from autotune.schema.errors import BadInput
from autotune.storage.identity import differences, identity_of
from support.commands import BIN, in_process
from support.exports import targets_environment
from support.launches import LLAMA_FLAGS, TORCHRUN
from support.network import WHAT_TRACING_NEEDS, addresses_in, can_trace, traced
from support.own_data import chat, words, write_jsonl, write_tokenizer

PROBLEM = ["model=llama3-8b", "cluster=h100", "cluster.devices=1", "job.adapter=lora"]
ONE_RECIPE = ["recipe.micro_batch=2", "recipe.compile=false", "recipe.recompute=none"]
TOOL_CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
PARTS = [{"type": "text", "text": words(2)}, {"type": "image"}, {"type": "text", "text": words(3)}]
SHAREGPT = [{"from": "human", "value": words(2)}, {"from": "gpt", "value": words(5)}]
ANSWERS = {"chosen": chat(2, 5)[1:], "rejected": chat(2, 1)[1:]}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(autouse=True)
def asked(here, monkeypatch):
    """Count in this process, which saves seconds of imports. Return the questions so far."""
    questions = []

    def ask(question):
        questions.append(question)
        try:
            return json.loads(json.dumps(count_tokens(question, lambda *_: None)))
        except BadInput as error:
            return {"refusal": str(error)}

    monkeypatch.setattr(process, "ask", ask)
    return questions


@pytest.fixture
def load(tokenizer):
    def request_for(file, *settings):
        named = [f"job.dataset={file}", f"job.tokenizer={tokenizer}"]
        return load_request([*PROBLEM, *named, *settings])

    return request_for


@pytest.fixture
def texts():
    """Write 100 examples of 50 tokens, 99 of 100, and an outlier of 5,000."""
    lengths = [50] * 100 + [100] * 99 + [5000]
    return write_jsonl("texts.jsonl", [{"text": words(length - 2)} for length in lengths])


@pytest.mark.parametrize(
    ("row", "settings", "lengths"),
    [
        ({"text": words(5)}, "", (7,)),
        ({"text": words(5) + "</s>"}, "", (7,)),
        ({"messages": chat(2, 5), "text": "unused"}, "", (13,)),
        ({"messages": [{"role": "user", "content": PARTS}]}, "", (8,)),
        ({"messages": [*chat(2), TOOL_CALL], "tools": '[{"name": "f"}]'}, "", (10,)),
        ({"conversations": SHAREGPT, "system": words(1)}, "", (17,)),
        ({"prompt": words(2), "completion": words(5)}, "", (9,)),
        ({"prompt": words(2), "completion": '[{"a": 1}]'}, "", (6,)),
        ({"prompt": chat(2), "completion": ANSWERS["chosen"]}, "", (13,)),
        ({"instruction": words(2), "input": words(1), "output": words(5)}, "", (14,)),
        ({"input_ids": [5, 6, 7]}, "", (3,)),
        ({"Q": words(2), "A": words(5), "text": "w"}, "job.dataset_columns=Q+A", (9,)),
        ({"Q": words(2), "my A": words(5)}, "job.dataset_columns=['Q']", (4,)),
        (chat(2, 5), "", (13,)),
        ({"prompt": words(2), "chosen": words(5), "rejected": "w"}, "job.task=dpo", (9, 5)),
        ({"prompt": chat(2), **ANSWERS}, "job.task=dpo", (13, 9)),
        (
            {"prompt": "w w", "chosen": chat(2, 5), "rejected": chat(2, 1)},
            "job.task=reward",
            (13, 9),
        ),
        ({"prompt": chat(2), "answer": "4"}, "job.task=grpo", (7,)),
        ({"text": words(5), "label": 1}, "job.task=classify", (6,)),
        ({"text": "x" * 40}, "job.tokenizer=estimate", (11,)),
    ],
)
def test_each_shape_is_counted_with_its_special_tokens(load, row, settings, lengths):
    request = load(write_jsonl("a.jsonl", [row]), *settings.split())
    assert request.dataset.counted == (lengths,)


def test_every_format_gives_the_same_lengths(load):
    examples = [{"messages": chat(2, 5)}, {"messages": [*chat(2), TOOL_CALL]}]
    lines = Path(write_jsonl("a[1].jsonl", examples)).read_text()
    Path("a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("windows.jsonl").write_text(lines.replace("\n", "\r\n\r\n"), encoding="utf-16")
    Path("a.json").write_text(json.dumps(examples, indent=1))
    table = pd.DataFrame(examples)
    table.to_parquet("a.parquet")
    table.to_csv("python.csv")
    as_json = pd.DataFrame({"id": [1, 2], "Messages ": table.messages.map(json.dumps)})
    as_json.to_csv("excel.csv", sep=";", index=False, encoding="utf-8-sig")
    Path("hinted.csv").write_text("sep=|\n" + as_json.to_csv(sep="|"))
    for path in Path().iterdir():
        assert load(path).dataset.counted == ((13,), (9,)), path


def test_content_may_be_text_in_one_row_and_parts_in_the_next(load):
    examples = [{"messages": [{"role": "user", "content": content}]} for content in ("w\nw", PARTS)]
    Path("a.json").write_text(json.dumps(examples))
    datasets.Dataset.from_list(examples, on_mixed_types="use_json").to_parquet("a.parquet")
    assert load("a.json").dataset.counted == load("a.parquet").dataset.counted == ((5,), (8,))


def test_a_csv_cell_stays_text_and_an_empty_one_is_reported(load):
    Path("a.csv").write_text('id,text\n1,None\n2,\n3,"w,\nw"\n')
    request = load("a.csv")
    assert request.dataset.counted == ((3,), (4,))
    assert any("Left out: 1 of the 3 rows" in note for note in request.notes)


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.jsonl", '{"id": 1, "body": "w"}', "", "columns are: id, body.*job.dataset_columns="),
        ("a.jsonl", '{"text": "w"}', "job.dataset_columns=body", "names body, but .* are: text"),
        ("a.jsonl", '{"chosen": "w", "rejected": "w"}', "", "add job.task=dpo"),
        ("a.jsonl", '{"text": "w"}\n\n{"text": "w', "", "line 3 is not valid JSON"),
        ("a.jsonl", '{"messages": [{"role": "x", "content": ""}]}', "", "line 1.*Unknown role"),
        ("a.jsonl", '{"messages": [{"role": "user", "text": "w"}]}', "", "has no `content`"),
        ("a.jsonl", "\n", "", "it is empty"),
        ("a.csv", "text\nw, w\n", "", "more cells than the header"),
        ("a.parquet", "text", "", "not valid PARQUET"),
        ("a.txt", "w", "", "must end in .*job.data"),
        ("a.jsonl", '{"text": "w"}', "job.lengths=600,4096", "both give"),
        ("a.jsonl", '{"text": "w"}', "job.tokenizer=null", "llama3-8b comes without a tokenizer"),
        ("a.jsonl", '{"text": "w"}', "job.tokenizer=.", "holds no tokenizer"),
    ],
)
def test_a_fault_is_named(load, name, content, settings, message):
    Path(name).write_text(content)
    with pytest.raises(BadInput, match=message):
        load(name, *settings.split())


def test_rows_of_each_shape_are_counted_and_empty_ones_reported(load):
    mixed = [{"text": words(5)}, {"messages": chat(2, 5)}, None, {"input_ids": [1]}, {"text": "w"}]
    request = load(write_jsonl("a.jsonl", mixed))
    assert request.dataset.counted == ((7,), (13,), (1,), (3,))
    notes = " ".join(request.notes)
    assert "2 with text, 1 with messages, 1 with input_ids" in notes
    assert "Left out: 1 of the 5 rows" in notes
    assert load("a.jsonl", "job.dataset_columns=messages").dataset.counted == ((13,),)
    request = load(write_jsonl("b.jsonl", [{"prompt": "w", "completion": None}]))
    assert "`completion` is empty in 1 row" in " ".join(request.notes)


def test_shards_are_one_dataset_without_their_test_split(load):
    Path("data").mkdir()
    Path("data/README.md").touch()
    for shard in (1, 2):
        pd.DataFrame({"text": [words(shard)] * 2}).to_parquet(f"data/train-{shard}.parquet")
    assert load("data").dataset.counted == ((3,), (3,), (4,), (4,))
    Path("data/test-1.parquet").write_text("broken")
    with pytest.raises(BadInput, match=r"splits.*'job\.dataset=data/train\*'"):
        load("data")
    dataset = load("data/train*").dataset
    assert (dataset.files, dataset.examples) == (2, 4)
    with pytest.raises(BadInput, match=r"test-1\.parquet is not valid"):
        load("data/*.parquet")


def test_an_export_says_that_its_steps_are_one_epoch(tokenizer):
    # A step has 83.2 tokens, which rounded down would make a sixth step.
    write_jsonl("a.jsonl", [{"input_ids": [1] * length} for length in [10, 10, 10, 11, 11] * 8])
    done = in_process("export", *PROBLEM, *ONE_RECIPE, "framework=trl", "job.dataset=a.jsonl")
    assert "so it is one epoch: 416." in done.stderr
    assert "--max_steps 5 " in Path("export/transformers/launch.sh").read_text()


def test_the_sweep_of_a_command_refuses_a_dataset_before_it_runs(texts):
    done = in_process("sweep", f"job.dataset={texts}", "--", "touch", "ran", status=2)
    assert "the data that the command itself loads" in done.stderr
    assert not Path("ran").exists()


def test_the_advice_is_for_the_offer_to_rent(tokenizer, texts):
    Path("offers.csv").write_text("device,price per hour\na100-80gb,0.1\nh100,9\n")
    settings = ["model=llama3-8b", "job.adapter=lora", *ONE_RECIPE, "plan.prices=offers.csv"]
    settings += [f"job.dataset={texts}", f"job.tokenizer={tokenizer}"]
    assert "With: 1 x a100-80gb" in " ".join(in_process("plan", *settings).stdout.split())
    hurried = in_process("plan", *settings, "job.days=1e-6").stdout
    assert "With: 1 x h100" in " ".join(hurried.split())


def test_the_other_keys_for_files_point_to_this_one(texts):
    with pytest.raises(BadInput, match=r"goes in job\.dataset"):
        load_request([*PROBLEM, f"job.lengths={texts}"])
    assert "job.dataset=" in " ".join(load_request([*PROBLEM, f"job.data={texts}"]).notes)


def test_a_tokenizers_own_code_does_not_run_unasked(load, texts):
    folder = write_tokenizer(Path("own"))
    Path("own/code.py").write_text("open('ran', 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["code.Own", None]}}
    Path("own/tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match=r"model\.trust_remote_code=true"):
        load(texts, f"job.tokenizer={folder}")
    assert not Path("ran").exists()


def test_one_outlier_does_not_set_the_length_and_an_epoch_is_the_job(load, texts):
    request = load(texts)
    job = request.problem.job
    assert (job.seq_len, job.tokens) == (128, 100 * 50 + 99 * 100 + 128)
    assert job.lengths.mean == pytest.approx(job.tokens / 200, abs=0.01)
    assert "holds 99.5% of the examples whole. Set that maximum" in " ".join(request.notes)
    assert load(texts, "job.seq_len=8192", "job.tokens=1e9").problem.job.seq_len == 5000


def test_prompts_give_grpo_its_prompt_length(load):
    job = load(write_jsonl("a.jsonl", [{"prompt": words(90)}] * 3), "job.task=grpo").problem.job
    assert (job.prompt_len, job.seq_len, job.tokens) == (96, 608, 3 * 8 * 608)


def test_round_lengths_and_padding():
    assert list(map(round_length, (1, 17, 96, 97, 1024, 1025))) == [16, 24, 96, 128, 1024, 1536]
    pairs = ((10, 4), (20, 30), (500, 7))
    dataset = DatasetLengths(path="", tokenizer=None, read_as="", examples=3, counted=pairs)
    assert dataset.covering_length == 32
    batches = [[min(n, 40) for n in one + other] for one, other in product(pairs, repeat=2)]
    real_share = fmean(map(fmean, batches)) / fmean(map(max, batches))
    assert dataset.padding_share(40, 2) == pytest.approx(1 - real_share)


@pytest.mark.parametrize("order", [sorted, list])
def test_a_sample_is_fair_to_a_sorted_or_interleaved_file(load, monkeypatch, order):
    monkeypatch.setattr(rows, "MAX_SAMPLE_ROWS", 300)
    lengths = order([10, 20, 30, 100] * 750)
    request = load(
        write_jsonl("a.jsonl", [{"input_ids": [1] * n} for n in lengths]), "job.seq_len=512"
    )
    dataset = request.dataset
    assert (dataset.examples, len(dataset.counted)) == (3000, 300)
    # A random sample of this size would have a standard error of 5%.
    assert dataset.tokens == pytest.approx(sum(lengths), rel=0.03)
    assert request.problem.job.seq_len == 512  # A longer example may have been missed.
    assert "longest may have been missed" in " ".join(request.notes)


def test_the_cache_holds_no_text_and_follows_the_file_and_the_template(load, asked, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", "cache")
    write_tokenizer("own")
    write_jsonl("a.jsonl", [{"messages": [{"role": "user", "content": "secret"}]}])

    def longest():
        process.cached_answer.cache_clear()
        return load("a.jsonl", "job.tokenizer=own").dataset.longest

    assert (longest(), longest(), len(asked)) == (4, 4, 1)
    assert ["secret" in path.read_text() for path in Path("cache").rglob("*.json")] == [False]
    write_jsonl("a.jsonl", [{"messages": chat(3)}])
    assert longest() == 6
    Path("own/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert longest() == 3


def test_a_saved_config_needs_no_file_and_a_changed_file_is_another_sweep(load, texts):
    request = load(texts)
    Path("saved.yaml").write_text(yaml.safe_dump(to_config(request)))
    Path(texts).rename("moved.jsonl")
    saved = load_request(["saved.yaml"])
    assert saved.problem.job == request.problem.job
    assert identity_of(saved) == identity_of(request) == identity_of(load("moved.jsonl"))
    write_jsonl(texts, [{"text": words(110)}])
    [difference] = differences(identity_of(request), identity_of(load(texts)))
    assert difference.startswith("job.lengths")


def test_a_plan_reports_cuts_padding_and_an_epoch(tokenizer, texts):
    settings = [*PROBLEM, *ONE_RECIPE, f"job.dataset={texts}", f"job.tokenizer={tokenizer}"]
    plan = json.loads(in_process("plan", "--json", *settings).stdout)
    dataset, best = plan["dataset"], plan["ranked"][0]
    assert dataset["lengths"] == {"p50": 50, "p90": 100, "p95": 100, "p99": 100, "max": 5000}
    assert dataset["cuts"][0] == {
        "max_length": 64,
        "examples_cut_share": 0.5,
        "tokens_lost_share": pytest.approx((99 * 36 + 4936) / 19_900),
    }
    [epoch] = dataset["epochs"]
    assert epoch["steps"] == 25
    assert epoch["padding_share"] == pytest.approx(1 / 7, abs=0.005)
    steps_s = epoch["time_s"] * best["training"]["goodput"]
    assert steps_s == pytest.approx(25 * best["step_time_s"], rel=0.01)
    assert epoch["time_interval_s"][0] < epoch["time_s"] < epoch["time_interval_s"][1]
    assert epoch["speedups"]["packing"] > 1

    text = " ".join(in_process("plan", *settings, "framework=trl").stdout.split())
    assert "200 examples and 19,900 tokens" in text
    assert "train with max_length=128" in text
    text = " ".join(in_process("plan", *settings, "job.seq_len=64").stdout.split())
    assert "a plan with job.seq_len=128 would keep 99.5% whole" in text
    assert re.search(r"Training: 11,400 tokens take [\d.]+ s \(", text)
    text = " ".join(in_process("plan", *settings, "job.seq_len=1024").stdout.split())
    assert "few examples need so much memory: a plan with job.seq_len=128" in text


def test_compared_jobs_read_the_file_once_and_each_has_its_epoch(tokenizer, texts, asked):
    settings = [*PROBLEM, *ONE_RECIPE, f"job.dataset={texts}", f"job.tokenizer={tokenizer}"]
    settings += ["job.seq_len=[64,128]", "cluster.devices=1,2"]
    epochs = json.loads(in_process("plan", "--json", *settings).stdout)["dataset"]["epochs"]
    assert sorted(epoch["tokens"] for epoch in epochs) == [11_400, 11_400, 15_028, 15_028]
    assert "One epoch with each best recipe" in in_process("plan", *settings).stdout
    assert len(asked) == 1


def test_the_tokenizer_is_that_of_the_model_or_of_the_command(texts):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    write_tokenizer("llama")
    Path("llama/config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    request = load_request(["model=llama/config.json", "cluster=h100", f"job.dataset={texts}"])
    assert request.dataset.longest == 5000

    command = "trl sft --model_name_or_path llama --max_length 256 --packing --bf16"
    settings = ["--json", "cluster=h100", f"job.dataset={texts}", "--", *command.split()]
    [epoch] = json.loads(in_process("plan", *settings).stdout)["dataset"]["epochs"]
    assert (epoch["max_length"], epoch["tokens"]) == (256, 14_900 + 256)
    assert epoch["padding_share"] is None


@pytest.mark.heavy
@pytest.mark.skipif(not can_trace(), reason=WHAT_TRACING_NEEDS)
def test_the_real_process_contacts_nobody_and_leaves_no_copy(here, tokenizer, texts):
    Path("home").mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(here / "home")}
    command = [BIN / "autotune", "explain", *PROBLEM, f"job.dataset={texts}"]
    command = traced([*command, f"job.tokenizer={tokenizer}"], here / "calls")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "75 tokens on average" in " ".join(done.stdout.split()), done.stderr
    assert not addresses_in(here / "calls")
    kept = [path.parent.name for path in Path("home").rglob("*") if path.is_file()]
    assert kept == ["datasets"]


TRL_LENGTHS = """
import json, sys
from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
sizes = dict(hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=1)
options = dict(max_length=None, use_cpu=True, bf16=False, report_to=[])
for file in sys.argv[2:]:
    rows = load_dataset("json", data_files=file, split="train", cache_dir="cache")
    model, reference = (LlamaForCausalLM(LlamaConfig(**sizes)) for _ in range(2))
    data = dict(train_dataset=rows, processing_class=tokenizer)
    if "chosen" in rows.column_names:
        pairs = DPOTrainer(model, reference, DPOConfig("out", **options), **data).train_dataset
        sides = ("chosen_ids", "rejected_ids")
        print(json.dumps([[len(row["prompt_ids"] + row[side]) for side in sides] for row in pairs]))
    else:
        trainer = SFTTrainer(model, SFTConfig("out", loss_type="nll", **options), **data)
        print(json.dumps([[len(ids)] for ids in trainer.train_dataset["input_ids"]]))
"""


@pytest.mark.heavy
def test_the_counts_are_those_of_trls_own_trainers(load, tokenizer, tmp_path):
    shapes = [
        [{"text": words(5)}, {"text": "w </s>"}],
        [{"messages": chat(2, 5, 1, 1), "tools": '[{"name": "f"}]'}],
        [{"prompt": "w w", "completion": "w w"}],
        [{"prompt": chat(2), "completion": ANSWERS["chosen"]}],
        [{"prompt": words(2), "chosen": words(5), "rejected": "w </s>"}],
        [{"chosen": words(5), "rejected": words(2) + "other"}],
        [{"prompt": chat(2), **ANSWERS}],
        [{"chosen": chat(2, 5), "rejected": chat(2, 1)}],
    ]
    tasks = ["job.task=dpo" if "chosen" in shape[0] else "job.task=lm" for shape in shapes]
    files = [write_jsonl(tmp_path / f"{i}.jsonl", shape) for i, shape in enumerate(shapes)]
    done = subprocess.run(
        [sys.executable, "-c", TRL_LENGTHS, tokenizer, *files],
        cwd=tmp_path,
        env=targets_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    of_trl = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[[")]
    ours = [load(file, task).dataset.counted for file, task in zip(files, tasks, strict=True)]
    assert [list(map(list, counted)) for counted in ours] == of_trl


def test_a_pretraining_command_packs_the_dataset(tokenizer, texts):
    command = f"{TORCHRUN} pretrain_gpt.py {LLAMA_FLAGS} --micro-batch-size 1".split()
    data = [f"job.dataset={texts}", f"job.tokenizer={tokenizer}"]
    [with_data] = load_plan_requests(["cluster=h100", *data], command, None)
    [without] = load_plan_requests(["cluster=h100"], command, None)
    assert with_data.problem.job.packing
    assert with_data.problem.job.tokens_per_step == without.problem.job.tokens_per_step
    assert not without.problem.job.packing
