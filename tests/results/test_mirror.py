"""The mirror, against a real MLflow store and a real server."""

import shutil
import socket

import pytest

from autotune.inputs.request import load_request
from autotune.results.folder import open_folder
from autotune.results.mirror import Mirror
from autotune.results.tracking import Tracking
from autotune.results.ui_server import choose_port, ui_server
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Outcome
from support.outcomes import make_result, make_trial, measured

TRIALS = (
    make_trial(0, measured(2.0, 4.0)),
    make_trial(1, measured(1.0, 2.0), micro_batch=4, zero=3),
    make_trial(2, Outcome(status="failed", message="a bug", traceback="its frames"), tp=2),
)


def mirror_sweep(trials):
    request, warnings = load_request([]), []
    with open_folder(request) as folder:
        result = make_result(request, folder.path, trials)
        folder.write_result(result)
        mirror = Mirror(request, folder, warnings.append)
        for count in range(len(trials) + 1):
            mirror.log_trials(result.trials[:count])
        mirror.log_result(result)
    return warnings


def stored_runs():
    client = Tracking.from_environment().client()
    runs = client.search_runs([client.get_experiment_by_name("autotune").experiment_id])
    *children, parent = sorted(runs, key=lambda run: run.info.run_name)
    return client, parent, children


def test_a_resumed_sweep_has_one_parent_and_one_child_a_trial(here):
    assert mirror_sweep(TRIALS[:1]) == mirror_sweep(TRIALS) == []
    client, parent, children = stored_runs()
    assert [run.info.run_name for run in children] == ["00 mb1 fp32", "01 mb4 zero3 fp32", "02 mb1 tp2 fp32"]
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    assert [run.info.status for run in (*children, parent)] == ["FINISHED", "FINISHED", "FAILED", "FINISHED"]

    winner = children[1]
    assert winner.data.params.items() >= {"micro_batch": "4", "zero": "3", "sequence_parallel": "false"}.items()
    expected = {
        "step_time_s": 1.5,
        "peak_gib": 0.25,
        "predicted_peak_gib": 0.5,
        "predicted_tokens_per_s_per_device": 128,
    }
    assert winner.data.metrics.items() >= expected.items()
    history = {key: client.get_metric_history(winner.info.run_id, key) for key in ("loss", "time_s")}
    assert [(metric.step, metric.value) for metric in history["loss"]] == [(1, 8), (2, 7), (3, 6), (4, 5)]
    assert [(metric.step, metric.value) for metric in history["time_s"]] == [(3, 1), (4, 2)]

    assert (parent.data.tags["best"], parent.data.metrics["speedup"]) == ("mb4 zero3 fp32", 2)
    artifacts = {file.path for file in client.list_artifacts(parent.info.run_id)}
    assert artifacts == {"config.yaml", "result.json", "runs.csv", "best.yaml", "best.json"}
    assert [file.path for file in client.list_artifacts(children[2].info.run_id)] == ["traceback.txt"]
    assert [path.name for path in here.iterdir()] == ["sweeps"]


def test_a_server_that_is_down_warns_once_and_is_filled_in_later(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    port = choose_port(0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{port}")
    [warning] = mirror_sweep(TRIALS)
    assert f"http://127.0.0.1:{port}" in warning
    assert "secret" not in warning

    with ui_server(Tracking(f"sqlite:///{tmp_path}/server.db", embedded=False), port):
        assert mirror_sweep(TRIALS) == []
        assert len(stored_runs()[2]) == len(TRIALS)
    assert not (tmp_path / "sweeps/mlflow.db").exists()


def test_a_port_that_is_taken_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(BadInput, match="is not free"):
        choose_port(taken.getsockname()[1])


def test_a_copied_folder_logs_its_artifacts_in_the_copy(here, monkeypatch):
    mirror_sweep(TRIALS[:1])
    shutil.copytree(here / "sweeps", here / "copy/sweeps")
    monkeypatch.chdir(here / "copy")
    assert mirror_sweep(TRIALS) == []
    _, parent, children = stored_runs()
    assert all(run.info.artifact_uri.startswith((here / "copy").as_uri()) for run in (parent, *children))


def test_a_store_that_is_interrupted_while_it_is_built_leaves_nothing_behind(here, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Tracking("sqlite://", embedded=False).client()  # so that MLflow is imported with its settings
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mlflow.store.db.utils._upgrade_db", interrupt)
        Tracking.from_environment().client()
    assert not list((here / "sweeps").iterdir())
