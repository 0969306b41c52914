"""The mirror is tested against a real MLflow store and a real server."""

import json
import select
import shutil
import socket
from dataclasses import replace

import psutil
import pytest

from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Outcome
from autotune.schema.result import Repeat
from autotune.storage.folder import open_folder
from autotune.storage.mlflow.mirror import Mirror
from autotune.storage.mlflow.tracking import Tracking
from autotune.storage.mlflow.ui_server import choose_port, ui_server
from autotune.storage.mlflow.view import VIEW_TAG, save_view
from support.commands import still_running
from support.outcomes import make_result, make_trial, measured

TRIALS = (
    make_trial(0, measured(2.0, 4.0)),
    make_trial(1, measured(1.0, 2.0), micro_batch=4, zero=3),
    make_trial(2, Outcome(status="failed", message="a bug", traceback="its frames"), tp=2),
)


def mirror_sweep(trials, repeats=(), words=()):
    request = load_request(words)
    warnings = []
    with open_folder(request) as folder:
        result = make_result(request, folder.path, trials, repeats)
        folder.write_result(result)
        mirror = Mirror(request, folder, warnings.append)
        for count in range(len(trials) + 1):
            mirror.log_trials(trials[:count])
        mirror.log_result(result)
    return warnings


def stored_runs():
    client = Tracking.from_environment().client()
    runs = client.search_runs([client.get_experiment_by_name("autotune").experiment_id])
    *children, parent = sorted(runs, key=lambda run: run.info.run_name)
    return client, parent, children


def metric_history(client, run, name):
    points = client.get_metric_history(run.info.run_id, name)
    return [(point.step, point.value) for point in points]


def artifacts_of(client, run):
    return {file.path for file in client.list_artifacts(run.info.run_id)}


def test_a_resumed_sweep_has_one_parent_and_one_child_a_trial(here):
    assert mirror_sweep(TRIALS[:1]) == mirror_sweep(TRIALS) == []
    client, parent, children = stored_runs()
    assert [(run.info.run_name, run.info.status) for run in children] == [
        ("00 mb1 fp32", "FINISHED"),
        ("01 mb4 zero3 fp32 ★ winner", "FINISHED"),
        ("02 mb1 tp2 fp32", "FAILED"),
    ]
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    assert parent.info.status == "FINISHED"

    _, winner, failed = children
    params = {"micro_batch": "4", "zero": "3", "sequence_parallel": "false"}
    assert winner.data.params.items() >= params.items()
    metrics = {
        "step_time_s": 1.5,
        "peak_gib": 0.25,
        "predicted_peak_gib": 0.5,
        "predicted_tokens_per_s_per_device": 128,
    }
    assert winner.data.metrics.items() >= metrics.items()
    assert metric_history(client, winner, "loss") == [(1, 8), (2, 7), (3, 6), (4, 5)]
    assert metric_history(client, winner, "time_s") == [(3, 1), (4, 2)]

    assert (parent.data.tags["best"], parent.data.metrics["speedup"]) == ("mb4 zero3 fp32", 2)
    result_files = {"config.yaml", "result.json", "runs.csv", "best.yaml", "best.json"}
    assert artifacts_of(client, parent) == result_files
    assert artifacts_of(client, failed) == {"traceback.txt"}
    assert [path.name for path in here.iterdir()] == ["sweeps"]


def in_the_view(client, experiment_id):
    """Return the trials' runs in the order of the view that `autotune ui` opens."""
    key = save_view(client, experiment_id, None)
    view = json.loads(client.get_experiment(experiment_id).tags[VIEW_TAG.format(key)])
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    runs = client.search_runs([experiment_id], view["searchFilter"], order_by=[order])
    return [run for run in runs if run.data.tags.get("role") != "sweep"]


def rounds_of(step_times_s):
    """Return the repeats of rounds. `step_times_s` has those of each finalist, by its number."""
    return [
        Repeat(
            number=number,
            finalists=tuple(step_times_s),
            outcome=measured(step_s),
            pools_all_rounds=True,
        )
        for round_ in zip(*step_times_s.values(), strict=True)
        for number, step_s in zip(step_times_s, round_, strict=True)
    ]


def test_the_winner_and_its_tie_are_marked_and_come_first_until_a_resume_beats_them(
    here, quick_mlflow
):
    too_tight = make_trial(0, measured(0.5, peak_bytes=2**40), micro_batch=8)
    close = [make_trial(size, measured(1.0), micro_batch=size) for size in (1, 2)]
    repeats = rounds_of({1: (1.12, 1.08), 2: (1.08, 1.1)})
    assert mirror_sweep([too_tight, *close], repeats, ["cluster.memory=1GiB"]) == []
    client, parent, _ = stored_runs()
    winner, tie, _ = runs = in_the_view(client, parent.info.experiment_id)
    names = [run.info.run_name for run in runs]
    assert names == ["02 mb2 fp32 ★ winner", "01 mb1 fp32 ☆ tie", "00 mb8 fp32"]
    assert [run.data.tags.get("place") for run in runs] == ["winner", "tie", None]
    assert tie.data.tags["mlflow.note.content"] in parent.data.tags["mlflow.note.content"]
    assert winner.data.metrics["step_time_s"] == pytest.approx((1.08 * 1.1) ** 0.5)

    faster = make_trial(3, replace(measured(0.6), status="pruned"), micro_batch=4)
    repeats += rounds_of({3: (0.6, 0.61)})
    assert mirror_sweep([too_tight, *close, faster], repeats, ["cluster.memory=1GiB"]) == []
    runs = in_the_view(client, parent.info.experiment_id)
    names = [run.info.run_name for run in runs]
    assert names == ["03 mb4 fp32 ★ winner", "00 mb8 fp32", "02 mb2 fp32", "01 mb1 fp32"]
    assert (runs[0].info.status, runs[0].data.tags["status"]) == ("FINISHED", "ok")
    assert not [run for run in runs[1:] if {"place", "mlflow.note.content"} & run.data.tags.keys()]
    single_runs = metric_history(client, winner, "single_run_tokens_per_s_per_device")
    assert sorted(step for step, _ in single_runs) == [0, 1, 2]


@pytest.mark.heavy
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


@pytest.mark.heavy
def test_a_server_that_dies_midway_warns_once_and_is_filled_in_when_it_is_back(here, monkeypatch):
    port = choose_port(0)
    store = Tracking(f"sqlite:///{here}/server.db", embedded=False)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    request = load_request([])
    warnings = []
    with open_folder(request) as folder:
        result = make_result(request, folder.path, TRIALS)
        mirror = Mirror(request, folder, warnings.append)
        with ui_server(store, port) as server:
            mirror.log_trials(result.trials[:1])
            assert len(stored_runs()[2]) == 1
            processes = [
                psutil.Process(server.pid),
                *psutil.Process(server.pid).children(recursive=True),
            ]
            for process in processes:
                process.kill()
            assert still_running(processes) == []
        mirror.log_trials(result.trials[:2])
        mirror.log_trials(result.trials)
        assert len(warnings) == 1
        with ui_server(store, port):
            mirror.log_result(result)
            assert [run.info.run_name[:2] for run in stored_runs()[2]] == ["00", "01", "02"]
    assert len(warnings) == 1


def test_a_server_that_never_answers_is_asked_twice_in_a_whole_sweep(here, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        [warning] = mirror_sweep(TRIALS)
        assert "timed out" in warning
        calls = 0
        while select.select([silent], [], [], 0)[0]:
            silent.accept()[0].close()
            calls += 1
    assert calls == 2


@pytest.mark.parametrize(
    "uri",
    [
        "http://me:hunter2@127.0.0.1:{port}",
        "http://hunter2@127.0.0.1:{port}",
        "http://me:hunter2%2Fx@127.0.0.1:{port}",
        "http://127.0.0.1:hunter2/x y@127.0.0.1:{port}",
        "http://127.0.0.1:{port}?token=hunter2",
        "postgresql://me:hunter2@127.0.0.1:{port}/runs",
        "unknown://me:hunter2/x@127.0.0.1:{port}",
    ],
)
def test_credentials_reach_no_message_and_no_file(here, monkeypatch, capfd, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(port=choose_port(0)))
    [warning] = mirror_sweep(TRIALS)
    assert "127.0.0.1" in warning
    assert "hunter2" not in warning + "".join(capfd.readouterr())
    assert not [
        path for path in here.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ]


def test_a_port_that_is_taken_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(BadInput, match="is not free"),
    ):
        choose_port(taken.getsockname()[1])


def test_a_copied_folder_logs_its_artifacts_in_the_copy(here, monkeypatch):
    mirror_sweep(TRIALS[:1])
    shutil.copytree(here / "sweeps", here / "copy/sweeps")
    monkeypatch.chdir(here / "copy")
    assert mirror_sweep(TRIALS) == []
    _, parent, children = stored_runs()
    assert all(
        run.info.artifact_uri.startswith((here / "copy").as_uri()) for run in (parent, *children)
    )


def test_a_store_that_is_interrupted_while_it_is_built_leaves_nothing_behind(here, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    Tracking("sqlite://", embedded=False).client()  # so that MLflow is imported with its settings
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mlflow.store.db.utils._upgrade_db", interrupt)
        Tracking.from_environment().client()
    assert not list((here / "sweeps").iterdir())


@pytest.mark.parametrize(
    ("uri", "address"),
    [
        ("http://admin:mlflow@mlflow.example:5000/", "http://mlflow.example:5000"),
        (
            "https://hub.example/user/me@corp.example/mlflow",
            "https://hub.example/user/me@corp.example/mlflow",
        ),
        ("http://hub.example?token=abc@def", "http://hub.example"),
    ],
)
def test_a_servers_link_keeps_its_host_and_loses_its_credentials(uri, address):
    assert Tracking(uri, embedded=False).address == address
