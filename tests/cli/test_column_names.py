"""A run table's misnamed column or misspelt word is read correctly, or named in a message."""

import csv
import io

import pytest

from autotune.cli.main import main
from autotune.inputs.tables.columns import COLUMNS
from autotune.inputs.tables.foreign_names import RELATED_BY_COLUMN, SYNONYMS_BY_COLUMN
from autotune.planning.predict_table import ADDED_COLUMNS
from support.tables import as_csv

ROW = {
    "framework": "megatron",
    "layers": 24,
    "hidden": 2048,
    "heads": 16,
    "kv_heads": 4,
    "ffn_hidden": 5632,
    "vocab": 32000,
    "seq_len": 2048,
    "global_batch": 64,
    "device": "a100-80gb",
    "devices": 8,
    "micro_batch": 4,
    "tp": 2,
    "pp": 2,
    "zero": 0,
    "recompute": "full",
    "precision": "fp16",
    "status": "ok",
    "step_time_s": 1.5,
}
PLAN = (
    "plan model=gpt2 cluster=a100-80gb framework=megatron parallelism=none search.history=runs.csv"
)


@pytest.fixture
def run(here, capsys):
    def run(*rows, command="predict runs.csv"):
        (here / "runs.csv").write_text(as_csv(*rows))
        return main(command.split()), *capsys.readouterr()

    return run


def renamed(column, name, **cells):
    return {name if key == column else key: cell for key, cell in (ROW | cells).items()}


def predictions(out):
    return [row[-len(ADDED_COLUMNS) :] for row in csv.reader(io.StringIO(out))][1:]


def test_every_synonym_stands_for_exactly_one_existing_column():
    assert {*SYNONYMS_BY_COLUMN, *RELATED_BY_COLUMN} <= set(COLUMNS)
    names = [*" ".join(SYNONYMS_BY_COLUMN.values()).split(), *COLUMNS]
    assert len({name.replace("_", "") for name in names}) == len(names)


@pytest.mark.parametrize(
    ("column", "name"),
    [
        ("micro_batch", "per_device_train_batch_size"),
        ("micro_batch", "microBatchSize"),
        ("tp", "--tensor-model-parallel-size"),
        ("pp", "Pipeline Parallel"),
        ("zero", "ZeRO stage"),
        ("zero", "recipe.zero"),
        ("kv_heads", "num_key_value_heads"),
        ("devices", "GPUs"),
        ("step_time_s", "Step time (s)"),
    ],
)
def test_a_synonym_is_read_as_its_column(run, column, name):
    _, expected, score = run(ROW)
    status, out, err = run(renamed(column, name))
    assert (status, predictions(out)) == (0, predictions(expected))
    assert err.endswith(score)
    assert name in out


def test_a_switch_for_checkpointing_is_full_recompute_or_none(run):
    expected = predictions(run(ROW, ROW | {"recompute": "none"})[1])
    rows = (
        renamed("recompute", "gradient_checkpointing", recompute=word) for word in ("True", "False")
    )
    assert predictions(run(*rows)[1]) == expected


def test_joined_tables_use_whichever_name_a_row_fills_and_prefer_the_standard_name(run):
    rows = ROW, renamed("micro_batch", "mbs"), ROW | {"mbs": 1}
    assert predictions(run(*rows)[1]) == 3 * predictions(run(ROW)[1])


def test_two_synonyms_of_one_column_are_refused(run):
    status, _, err = run(renamed("tp", "tp_size") | {"tensor_parallel": 4})
    assert status == 2
    assert "tp_size and as tensor_parallel" in " ".join(err.split())


@pytest.mark.parametrize("command", ["predict runs.csv", "replay runs.csv", PLAN])
@pytest.mark.parametrize(
    ("column", "name"),
    [
        ("micro_batch", "micro_bacth"),
        ("micro_batch", "batch_size"),
        ("precision", "percision"),
        ("precision", "dtype"),
        ("zero", "zreo"),
        ("recompute", "use_activation_checkpointing"),
        ("tp", "params.tensor_parallelism"),
        ("framework", "framwork"),
    ],
)
def test_a_near_miss_is_refused_by_name(run, command, column, name):
    status, out, err = run(renamed(column, name), command=command)
    assert (status, out) == (2, "")
    assert f"{name} looks like {column}" in " ".join(err.split())


def test_unrelated_columns_pass_without_a_note(run):
    names = (
        "model source pp_overlap vision_tp qk_head_dim stage_count lora_alpha grad_norm "
        "min_length mfu nodes pool"
    )
    beside_ours = "batch_size dtype throughput recompute_method"
    _, expected, score = run(ROW)
    status, out, err = run(ROW | dict.fromkeys(f"{names} {beside_ours}".split(), 7))
    assert (status, predictions(out), err) == (0, predictions(expected), score)


@pytest.mark.parametrize(
    ("column", "name", "cell"),
    [
        ("framework", "trainer", "alice"),
        ("pp", "pipeline", "nightly-123"),
        ("precision", "dtype", "bfloat16"),
        ("tp", "tp_world_size", 2),
        ("recompute", "selective_ac", "true"),
    ],
)
def test_a_faint_resemblance_is_named_and_the_table_is_still_estimated(run, column, name, cell):
    status, _, err = run(renamed(column, name, **{column: cell}))
    assert status == 0
    note = f"The column {name} is not read. To have it used, give it as {column}."
    assert note in " ".join(err.split())


def test_a_measurement_in_other_units_is_named_and_not_scored(run):
    status, out, err = run(renamed("step_time_s", "step_time_ms"))
    assert (status, predictions(out)) == (0, predictions(run(ROW)[1]))
    assert "step_time_ms is not read" in err
    assert "Throughput" not in err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("megatorn", "megatron"), ("DeepSped", "deepspeed"), ("hf-trainr", "hf-trainer")],
)
def test_a_misspelt_framework_is_not_estimated(run, typed, meant):
    [cells] = predictions(run(ROW | {"framework": typed})[1])
    *figures, problem = cells
    assert set(figures) == {""}
    assert f"Did you mean {meant}?" in problem


@pytest.mark.parametrize("command", ["predict runs.csv", "replay runs.csv", PLAN])
@pytest.mark.parametrize(
    ("column", "word"),
    [
        ("framework", "torchtune"),
        ("status", "okk"),
        ("time_evidence", "mesured"),
        ("memory_rank", "mean"),
    ],
)
def test_an_unknown_word_is_named(run, command, column, word):
    status, _, err = run(ROW, ROW | {column: word}, command=command)
    assert status == 0
    assert f"{column}={word} " in " ".join(err.split())


def test_other_words_for_a_status_are_read(run):
    _, _, err = run(ROW | {"status": "Success"}, ROW | {"status": "out of memory"})
    assert "of 1 run that finished" in err
    assert "of 1 run that ran out of memory" in err


def test_full_width_letters_and_digits_are_read(run):
    def full_width(text):
        return "".join(chr(ord(letter) + 0xFEE0) for letter in text)

    _, expected, score = run(ROW)
    _, out, err = run(ROW | {"framework": full_width("megatron"), "step_time_s": full_width("1.5")})
    assert (predictions(out), err) == (predictions(expected), score)
