"""`autotune predict` reads a run table, and writes it back with predictions."""

import csv
import io
import os

import pytest

from autotune.cli.main import main
from autotune.planning.predict_table import predict_table
from autotune.priors.predict import predict
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB
from autotune.storage.run_table import run_table
from support.commands import autotune
from support.outcomes import make_result, make_trial, measured
from support.requests import explained, request_of
from support.tables import as_csv

ROW = {
    "model": "llama",
    "framework": "megatron-lm",
    "layers": "32",
    "hidden": "4096",
    "heads": "32",
    "kv_heads": "8",
    "ffn_hidden": "14336",
    "vocab": "128256",
    "seq_len": "4096",
    "global_batch": "64",
    "device": "h100",
    "devices": "8",
    "tp": "2",
    "pp": "2",
    "sequence_parallel": "true",
    "status": "ok",
    "mine": "a, b",
}
WORDS = "model=llama3-8b cluster=h100 framework=megatron recipe.tp=2 recipe.pp=2"


@pytest.fixture
def predicted(here, capsys):
    def run(content):
        (here / "runs.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        assert main(["predict", "runs.csv"]) == 0
        out, err = capsys.readouterr()
        return list(csv.DictReader(io.StringIO(out))), err

    return run


def speed(row):
    return float(row["predicted_tokens_per_s_per_device"])


def test_rows_keep_their_order_and_cells_and_get_explains_figures(predicted):
    written = [ROW, ROW | {"device": "h1000"}, ROW | {"pp": "1"}]
    rows, _ = predicted(as_csv(*written))
    assert [{key: row[key] for key in ROW} for row in rows] == written
    expected = explained(WORDS).estimate.prediction
    assert speed(rows[0]) == pytest.approx(expected.tokens_per_s_per_device, rel=1e-5)
    assert float(rows[0]["predicted_reserved_gib"]) == pytest.approx(
        expected.peak_bytes / GIB, rel=1e-5
    )
    assert float(rows[0]["predicted_allocated_gib"]) < float(rows[0]["predicted_reserved_gib"])
    assert (rows[1]["fit_probability"], rows[0]["problem"]) == ("", "")
    assert "Did you mean h100?" in rows[1]["problem"]
    assert predicted(as_csv(*rows))[0] == rows  # its own output is a run table too


def test_labels_and_measurements_change_no_prediction(predicted):
    other = {
        "source": "x",
        "group": "y",
        "model": "gpt2",
        "notes": "tp=8",
        "status": "oom",
        "step_time_s": "9",
    }
    unlabelled, labelled = predicted(as_csv(ROW, ROW | other | {"peak_reserved_gib": "3"}))[0]
    assert list(unlabelled.values())[-8:] == list(labelled.values())[-8:]


def test_a_measurement_that_is_not_a_number_is_not_scored_and_its_row_is_still_estimated(predicted):
    outcomes = [
        {"status": "oom", "tokens_per_s_per_device": "0", "step_time_s": "OOM"},
        {"step_time_s": "1,500"},
    ]
    rows, score = predicted(as_csv(*(ROW | outcome for outcome in outcomes)))
    assert speed(rows[0]) == speed(rows[1]) > 0
    assert "Not scored: a measurement in 1 row. step_time_s=1,500 is not a number" in score
    assert "Throughput" not in score


def test_the_output_is_utf_8_in_any_locale(here):
    (here / "runs.csv").write_text(as_csv(ROW | {"model": "模型"}), encoding="utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "模型" in autotune("predict", "runs.csv", env=environment, encoding="utf-8").stdout


def test_an_unknown_framework_is_estimated_as_generic(predicted):
    table = as_csv(*(ROW | {"framework": name} for name in ("nemo", "ours", "generic")))
    rows, _ = predicted(table)
    known, unknown, generic = map(speed, rows)
    assert known != unknown == generic


def test_memory_rank_0_is_the_first_stage(predicted):
    # The logits give the last stage the highest peak.
    row = ROW | {"recompute": "full", "micro_batch": "8"}
    first, peak = predicted(as_csv(row | {"memory_rank": "0"}, row | {"memory_rank": "max"}))[0]
    stages = explained(f"{WORDS} recipe.recompute=full recipe.micro_batch=8").account.stages
    figures = [float(row["predicted_reserved_gib"]) for row in (first, peak)]
    assert figures == pytest.approx([stage.peak_bytes / GIB for stage in stages], rel=1e-5)
    assert first["fit_probability"] == peak["fit_probability"]


def test_memory_rank_last_is_the_last_stage(predicted):
    row = ROW | {"recompute": "none", "pp": "4", "vocab": "1024", "memory_rank": "last"}
    [last], _ = predicted(as_csv(row))
    stages = explained(f"{WORDS} recipe.pp=4 model.vocab=1024").account.stages
    assert stages[-1].peak_bytes < 0.9 * stages[0].peak_bytes
    assert float(last["predicted_reserved_gib"]) == pytest.approx(stages[-1].peak_bytes / GIB, 1e-5)


def test_the_devices_memory_adds_the_context_and_is_scored(predicted):
    [row], _ = predicted(as_csv(ROW))
    device_gib = float(row["predicted_device_gib"])
    assert 0.5 < device_gib - float(row["predicted_reserved_gib"]) < 4
    _, score = predicted(as_csv(ROW | {"peak_device_gib": str(device_gib / 1.2)}))
    assert "Memory: median absolute error 20.0% over 1 run." in score


def interval(row):
    return [float(row[f"predicted_{end}_tokens_per_s_per_device"]) for end in ("low", "high")]


def test_a_row_that_states_everything_has_explains_interval(predicted):
    stated = {"recompute": "none", "zero": "1", "tp_overlap": "false", "fused_loss": "false"}
    [row], _ = predicted(as_csv(ROW | stated))
    assert interval(row) == pytest.approx(explained(WORDS).estimate.speed_interval, rel=1e-5)
    low, high = interval(row)
    timed = [ROW | stated | {"tokens_per_s_per_device": rate} for rate in (low * 1.01, high * 1.01)]
    assert "Within the 80% interval: 1 of 2 runs." in predicted(as_csv(*timed))[1]


def test_an_unstated_setting_widens_the_interval_and_leaves_the_defaults_speed(predicted):
    (stated, unstated), _ = predicted(as_csv(ROW | {"recompute": "none"}, ROW | {"recompute": ""}))
    assert speed(unstated) == speed(stated)
    assert interval(unstated)[0] < 0.97 * interval(stated)[0]


def test_a_run_that_fits_only_with_an_unstated_setting_probably_had_it(predicted):
    row = ROW | {"micro_batch": "16"}
    rows, _ = predicted(as_csv(*(row | {"recompute": mode} for mode in ("none", "full", ""))))
    without, with_it, unstated = (float(row["fit_probability"]) for row in rows)
    assert without < 0.1 < 0.5 < unstated < 0.9 < with_it
    assert speed(rows[2]) == speed(rows[1])


def test_predict_scores_itself_on_measurements_and_never_on_predictions(predicted):
    expected = explained(WORDS).estimate.prediction
    timed = ROW | {
        "step_time_s": str(1.25 * expected.step_time_s),
        "peak_reserved_gib": str(expected.peak_bytes / GIB / 1.1),
    }
    _, score = predicted(
        as_csv(
            timed,
            timed | {"time_evidence": "predicted"},
            ROW | {"status": "oom", "device_memory_gib": "8"},
        )
    )
    assert "Throughput: median absolute error 25.0% over 1 run." in score
    assert "Memory: median absolute error 10.0% over 2 runs." in score
    assert "Predicted not to fit: 1 of 1 run that ran out of memory." in score


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"dp": "4"}, "must be devices=8"),
        ({"micro_batch": "3"}, "must divide global_batch=64"),
        ({"layers": ""}, "model.layers must be set"),
        ({"seq_len": "40,96"}, "seq_len=40,96 is not valid"),
        ({"precision": "nvfp4"}, "does not run precision=nvfp4"),
        ({"recompute": "some"}, "recompute=some is not valid"),
        ({"ep": "2"}, "must divide experts=0"),
        ({"tp": "0"}, "greater than 0"),
    ],
)
def test_a_row_that_cannot_be_estimated_says_why(predicted, change, problem):
    (good, bad), score = predicted(as_csv(ROW, ROW | change))
    assert speed(good) > 0
    assert problem in bad["problem"]
    assert "Line 3" in score


@pytest.mark.parametrize(
    "content",
    [
        as_csv(ROW, delimiter=";"),
        as_csv(ROW, delimiter="\t").encode("utf-16"),
        "\ufeffOur runs\n\n" + as_csv(ROW) + "\n,,,\n",
        as_csv(
            {f" {key.replace('_', ' ').title()}": f"{cell.upper()} " for key, cell in ROW.items()}
        ),
        as_csv(
            ROW
            | {
                "tp": "2.0",
                "layers": "32.0",
                "sequence_parallel": "1.0",
                "vpp": "NaN",
                "experts": "0",
            }
        ),
        as_csv(ROW | {"model": "modèle"}).encode("cp1252"),
        as_csv(ROW | {"devices": "", "dp": "2"}),
    ],
    ids=["semicolons", "utf-16", "title", "capitals", "data frame", "excel", "dp for devices"],
)
def test_a_table_reads_the_same_however_it_was_saved(predicted, content):
    [row], _ = predicted(content)
    assert speed(row) == pytest.approx(
        explained(WORDS).estimate.prediction.tokens_per_s_per_device, rel=1e-5
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n", "no header line"),
        ("layers,hidden,heads,heads\n", "heads twice"),
        ("layers,hidden,heads\n1,2,3,4\n", "line 2, has 4 cells"),
        ('layers,hidden,heads\n1,"2,3\n', "not valid CSV"),
        ("PK\0\0", "not a text file"),
    ],
)
def test_a_file_that_is_not_a_run_table_is_refused(here, content, message):
    (here / "runs.csv").write_text(content)
    with pytest.raises(BadInput, match=message):
        predict_table(here / "runs.csv")


def test_a_sweeps_own_table_gets_the_sweeps_predictions(predicted, here):
    request = request_of("model=gpt2 cluster=cpu")
    trial = make_trial(0, measured(2.0), zero=3, micro_batch=2)
    [row], _ = predicted(run_table(make_result(request, here, [trial])))
    [prediction] = predict(request.problem, [trial.recipe]).values()
    assert speed(row) == pytest.approx(prediction.tokens_per_s_per_device, rel=1e-5)
