"""Untidy files and values give the same result as clean ones, or an error that says where."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request, load_requests
from autotune.inputs.files import read_mapping
from autotune.inputs.tables.run_table import faults_of, read_run_table
from autotune.schema.errors import BadInput
from support.tables import as_csv

ROW = {
    "layers": "32",
    "hidden": "4096",
    "heads": "32",
    "ffn_hidden": "11008",
    "vocab": "32000",
    "seq_len": "2048",
    "global_batch": "64",
    "device": "a100-80gb",
    "devices": "8",
    "precision": "bf16",
    "fused_loss": "true",
    "recompute": "full",
    "recompute_share": "0.5",
    "tokens_per_s_per_device": "3125",
    "peak_reserved_gib": "61.125",
}
COMMAS = {"recompute_share": "0,5", "peak_reserved_gib": "61,125"}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
LLAMA |= {"intermediate_size": 128, "vocab_size": 512}
CLUSTER = "device: h100\ndevices: 16\nmemory: 70GiB\n"


def read(*rows, **dialect):
    Path("runs.csv").write_text(as_csv(*rows, **dialect), encoding="utf-8")
    return read_run_table(Path("runs.csv"), find_presets())


def grouped(separator):
    return {
        column: f"{int(cell):,}".replace(",", separator)
        for column, cell in ROW.items()
        if cell.isdigit()
    }


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        (COMMAS, ";"),
        (COMMAS, ","),
        (COMMAS | grouped("."), ";"),
        (COMMAS | grouped("\u202f") | {"devices": "8,0", "fused_loss": "1,0"}, "\t"),
        (grouped(","), ","),
        (grouped(","), "\t"),
        (grouped("'"), ";"),
        ({"tokens_per_s_per_device": "3,125.00", "vocab": "32000.000"}, ","),
        (
            {
                "device": "NVIDIA A100 80GB",
                "precision": "BFloat16",
                "fused_loss": "Yes",
                "seq_len": "2K",
            },
            ",",
        ),
    ],
)
def test_a_spreadsheets_row_is_the_clean_row(here, cells, delimiter):
    _, [clean] = read(ROW)
    _, [row] = read(ROW | cells, delimiter=delimiter)
    assert clean.problem.model.vocab == 32000
    assert (clean.tokens_per_s_per_device, clean.reserved_bytes) == (3125, 61.125 * 2**30)
    assert row == clean


@pytest.mark.parametrize(
    ("cells", "delimiter", "message"),
    [
        (
            {"recompute_share": "1", "vocab": "32.000"},
            ";",
            "line 2: vocab=32.000 may be 32.000 or 32000",
        ),
        ({"recompute_share": "1"}, ";", "line 2: peak_reserved_gib=61.125 may be 61.125 or 61125"),
        (
            {"recompute_share": "1", "vocab": "32.000"},
            ",",
            "line 2: vocab=32.000 may be 32.000 or 32000",
        ),
        (
            {"recompute_share": "0,5"},
            ",",
            "line 2: peak_reserved_gib=61.125 may be 61.125 or 61125",
        ),
    ],
)
def test_a_point_that_could_be_either_is_refused(here, cells, delimiter, message):
    with pytest.raises(BadInput, match=f"runs.csv, {message}"):
        read(ROW | cells, delimiter=delimiter)


@pytest.mark.parametrize("share", ["1", "1.0", "0.5"])
def test_a_comma_that_could_be_either_is_not_read(here, share):
    cells = {
        "recompute_share": share,
        "tokens_per_s_per_device": "3,125",
        "peak_reserved_gib": "61",
    }
    table, rows = read(ROW | cells, delimiter=";")
    assert rows[0].tokens_per_s_per_device is None
    assert faults_of(table, rows)[0].startswith(
        "Line 2: tokens_per_s_per_device=3,125 is not a number"
    )


def test_spacing_in_a_header_or_a_frameworks_name_does_not_matter(here):
    [row] = read(ROW | {"MicroBatch": "4", "Frame work": "Deep Speed"})[1]
    assert (row.recipe.micro_batch, row.problem.framework.name) == (4, "deepspeed")


def test_a_device_is_the_same_in_any_spelling(here):
    (here / "c.yaml").write_text(CLUSTER.replace("h100", "NVIDIA A100 80GB"))
    like = load_request(["model=gpt2", "cluster=c.yaml"]).problem
    assert (like.cluster.device, like.cluster.memory_bytes) == ("a100-80gb", 70 * 2**30)
    read(ROW | {"device": "NVIDIA A100 80GB"})
    [row] = read_run_table(Path("runs.csv"), find_presets(), like=like)[1]
    assert row.problem.cluster.memory_bytes == 70 * 2**30


def test_a_cpu_in_capitals_is_still_held_to_this_machines_memory(here):
    (here / "c.yaml").write_text("device: ours\nplatform: CPU\ndevices: 1\nmemory: 500TiB")
    notes = load_request(["model=tiny", "cluster=c.yaml"]).notes
    assert "more than this machine can give" in " ".join(notes)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("cluster.memory=80 GiB", "cluster.memory=80GiB"),
        ("cluster.memory=80Gi", "cluster.memory=80GiB"),
        ("cluster.memory=80GB", "cluster.memory=80000000000B"),
        ("job.seq_len=8k", "job.seq_len=8192"),
        ("job.global_batch=1.5K", "job.global_batch=1536"),
        ("job.tokens=1T", "job.tokens=1000000000000"),
        ("job.tokens=1e12", "job.tokens=1000000000000"),
        ("job.tokens=8.2B", "job.tokens=8200000000"),
        ("cluster=H200", "cluster=h200"),
        ("cluster=RTX 4090", "cluster=rtx4090"),
        ("precision=BF16", "precision=bf16"),
        ("precision=bfloat16", "precision=bf16"),
        ("recipe.precision=BF16,Float16", "recipe.precision=bf16,fp16"),
        ("recipe.grad_dtype=torch.bfloat16", "recipe.grad_dtype=bf16"),
        ("recipe.pp_schedule=1F1B,Zero-Bubble", "recipe.pp_schedule=1f1b,zero_bubble"),
        ("recipe.offload=Optimizer", "recipe.offload=optimizer"),
        ("job.adapter=LoRA", "job.adapter=lora"),
        ("model=Llama-3.1-70B", "model=llama3-70b"),
        ("model=GPT-2", "model=gpt2"),
        ("model=Llama-2-7B", "model=llama2-7b"),
    ],
)
def test_a_value_as_people_type_it(typed, clean):
    job = ["model=llama3-8b", "cluster=h100"]
    assert load_requests([*job, typed]) == load_requests([*job, clean])


@pytest.mark.parametrize(
    "word",
    [
        "job.seq_len=0",
        "job.seq_len=-8",
        "job.seq_len=2.5",
        "job.seq_len=0.0001k",
        "job.seq_len=1e30",
        "job.seq_len=8T",
        "job.tokens=-1",
        "job.tokens=inf",
        "job.tokens=nan",
        "model.vocab=32k",
        "model.layers=1e9",
        "cluster.devices=0",
        "cluster.devices=1.5",
        "cluster.memory=0GiB",
        "cluster.memory=80",
        "cluster.memory=80G",
        "recipe.tp=range(8,1)",
        "recipe.tp=0",
        "recipe.micro_batch=0.5",
        "search.trials=0",
        "model=Llama-3.1-9B",
        "model=Llama-27B",
        "job.global_batch=4M",
    ],
)
def test_a_size_that_cannot_be_meant_is_refused_by_name(word):
    with pytest.raises(BadInput, match=word.partition("=")[0]):
        load_request(["model=llama3-8b", "cluster=h100", word])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_with_nulls_in_a_folder_with_any_name(here, encoding):
    folder = here / "mes modèles=2 (b)"
    folder.mkdir()
    untidy = LLAMA | {"num_key_value_heads": None, "rope_scaling": None, "our_own_key": [1]}
    (folder / "config.json").write_text(json.dumps(untidy, indent=2), encoding, newline="\r\n")
    (folder / "ours.yaml").write_text(
        CLUSTER + "nic_gbps_per_node: null\n", encoding, newline="\r\n"
    )
    (here / "config.json").write_text(json.dumps(LLAMA))
    (here / "ours.yaml").write_text(CLUSTER)
    found, clean = (
        load_request([f"model={root}/config.json", f"cluster={root}/ours.yaml"]).problem
        for root in (folder, here)
    )
    assert replace(found, model=replace(found.model, name=clean.model.name)) == clean


@pytest.mark.parametrize(
    ("word", "content", "message"),
    [
        (
            "cluster=c.yaml",
            CLUSTER + "devices_pr_node: 4",
            "c.yaml, line 4: cluster.devices_pr_node is not a setting",
        ),
        (
            "cluster=c.yaml",
            CLUSTER.replace("16", "-1"),
            "c.yaml, line 2: cluster.devices=-1 must be greater",
        ),
        ("cluster=c.yaml", CLUSTER + "\tname: x", "c.yaml, line 4, is not a valid config"),
        (
            "cluster=c.yaml",
            CLUSTER + "devices: 8",
            "c.yaml, line 4, is not a valid config: found duplicate key",
        ),
        (
            "c.yaml",
            "model: gpt2\njob:\n  seq_len: long",
            "c.yaml, line 3: job.seq_len=long is not valid",
        ),
        (
            "model=c.json",
            json.dumps(LLAMA | {"num_key_value_heads": 3}),
            "c.json: model.kv_heads=3 must divide",
        ),
        (
            "baseline=c.json",
            '{"train_micro_batch_size_per_gpu": 0, "gradient_accumulation_steps": 2}',
            "c.json: In the",
        ),
        ("model=c.json", '{\n"a": 1,\n}', "c.json, line 3, is not valid JSON"),
    ],
)
@pytest.mark.parametrize("load", [load_request, load_requests])
def test_an_error_names_its_file_and_line(here, load, word, content, message):
    (here / word.rpartition("=")[2]).write_text(content)
    with pytest.raises(BadInput, match=f"^{message}"):
        load([word])


def test_an_error_names_the_cluster_file_that_a_config_names(here):
    (here / "c.yaml").write_text(CLUSTER.replace("16", "-1"))
    (here / "sweep.yaml").write_text("model: gpt2\ncluster: c.yaml")
    with pytest.raises(BadInput, match=r"^c.yaml, line 2: cluster.devices=-1"):
        load_request(["sweep.yaml"])


def test_a_key_on_the_command_line_is_not_blamed_on_a_file(here):
    (here / "c.yaml").write_text(CLUSTER)
    with pytest.raises(BadInput, match=r"^cluster.devices=-1"):
        load_requests(["cluster=c.yaml", "cluster.devices=-1"])


ALIASES = "a0: &a0 [1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.yaml", ALIASES, "over 100,000 values"),
        ("c.yaml", "a:\n" + "- 1\n" * 900_000, "over 100,000 values"),
        ("c.yaml", "a: &a [*a]", "nested more than 32"),
        ("c.yaml", "a: " + "[" * 5000 + "]" * 5000, "nested more than 32"),
        ("c.json", '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
        ("c.json", '{"a": ' + "9" * 5000 + "}", "not a valid config"),
        ("c.json", " " * (2**22 + 1), "over 4 MiB"),
    ],
    ids=["aliases", "a long list", "a loop", "deep YAML", "deep JSON", "a long number", "large"],
)
def test_a_file_past_a_limit_is_refused(here, name, content, message):
    (here / name).write_text(content)
    with pytest.raises(BadInput, match=message):
        read_mapping(here / name)


def test_a_preset_and_a_table_have_limits_too(here, monkeypatch):
    (here / "model").mkdir()
    (here / "model/ours.yaml").write_text(ALIASES)
    with pytest.raises(BadInput, match="over 100,000 values"):
        load_request(["model=ours"], config_dir=here)
    (here / "model/ours.yaml").write_text("a: " + "[" * 500 + "]" * 500)
    with pytest.raises(BadInput, match="nested more than 32"):
        load_request(["model=ours"], config_dir=here)
    monkeypatch.setattr("autotune.inputs.tables.csv_file.MAX_TABLE_BYTES", 100)
    with pytest.raises(BadInput, match="Split it"):
        read(ROW)


@pytest.mark.parametrize("words", ["cluster=cluster/ours.yaml", "cluster=ours", "model=ours"])
@pytest.mark.parametrize(
    "content",
    [
        "_target_: os.mkdir\npath: ran",
        "name: !!python/object/apply:os.mkdir [ran]",
        "# @package _global_\nhydra: {callbacks: {ours: {_target_: os.mkdir, path: ran}}}\n"
        "model: {_target_: os.mkdir}",
    ],
)
def test_a_model_or_cluster_file_builds_no_object(here, words, content):
    folder = here / words.partition("=")[0]
    folder.mkdir()
    (folder / "ours.yaml").write_text(content)
    with pytest.raises(BadInput):
        load_request([words], config_dir=here)
    assert not (here / "ran").exists()


@pytest.mark.parametrize(
    ("group", "valid"),
    [
        ("cluster", "{device: h100}"),
        ("model", "{layers: 2, hidden: 64, heads: 4, ffn_hidden: 128, vocab: 512}"),
    ],
)
@pytest.mark.parametrize(
    "more",
    [
        "trainer: {kind: command, command: 'mkdir ran {micro_batch}'}",
        "gate: {entry: os.mkdir}",
        "defaults: [/ours: runs, _self_]",
    ],
)
def test_a_model_or_cluster_preset_names_no_code(here, group, valid, more):
    for folder in (group, "ours"):
        (here / folder).mkdir()
    (here / "ours/runs.yaml").write_text("# @package _global_\ngate: {entry: os.mkdir}")
    preset = here / group / "ours.yaml"
    preset.write_text(f"# @package _global_\n{group}: {valid}\n")
    assert load_request([f"{group}=ours"], config_dir=here).gate.entry != "os.mkdir"
    preset.write_text(preset.read_text() + more)
    with pytest.raises(BadInput, match="would run code"):
        load_request([f"{group}=ours"], config_dir=here)


def test_a_clusters_preset_cannot_replace_the_trainer(here):
    (here / "cluster").mkdir()
    (here / "cluster/ours.yaml").write_text(
        "# @package _global_\ncluster: {device: h100}\ntrainer: {entry: os.mkdir}"
    )
    request = load_request(["cluster=ours"], config_dir=here)
    assert request.trainer.entry == "autotune.trainers.full.train"


def test_a_models_remote_code_is_never_imported(here):
    (here / "ours.py").write_text("open('ran', 'w')")
    remote = {
        "auto_map": {"AutoConfig": "ours.Config"},
        "_target_": "ours.Config",
        "trust_remote_code": True,
    }
    (here / "config.json").write_text(json.dumps(LLAMA | remote))
    assert load_request([f"model={here}"]).problem.model.hidden == 64
    assert not (here / "ran").exists()
