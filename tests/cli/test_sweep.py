"""Sweeps from the command line, with the real Ray, MLflow and trainer.

test_sweep_logic.py has the tests that need no real Ray.
"""

import csv
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest

from autotune.storage.mlflow.tracking import Tracking
from support.browser import Dom, opened
from support.commands import GRID_SWEEP, SMALL, autotune, in_process, running, still_running

SWEEP = ["sweep", *SMALL, "cluster.memory=5MiB", "recipe.precision=fp32", "search.prune=false"]
ENTRY_KEYS = {
    "recipe",
    "tokens_per_s_per_device",
    "step_time_s",
    "peak_gib",
    "time_evidence",
    "memory_evidence",
}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Return a folder with one finished sweep, and that sweep's process.

    The user's own packages in the folder have the names of modules that workers import.
    """
    folder = tmp_path_factory.mktemp("my runs é")
    for name in ("conf", "trainers", "autotune"):
        (folder / name).mkdir()
        (folder / name / "__init__.py").write_text("raise RuntimeError('not ours')")
    return folder, autotune(*SWEEP, "search.trials=3", cwd=folder)


def result_in(folder):
    [path] = folder.glob("sweeps/tiny-*/result.json")
    return json.loads(path.read_text())


def test_a_sweep_shows_progress_then_a_ranked_table_and_the_winner(swept):
    folder, done = swept
    result = result_in(folder)
    assert [trial["status"] for trial in result["trials"]] == ["ok"] * 3
    assert len(re.findall(r"trial \d: ok, measured", done.stderr)) == 3
    for finalist in result["finalists"]:
        repeats = finalist["tokens_per_s_per_device_repeats"]
        assert done.stderr.count(f"trial {finalist['number']} again: ok") >= len(repeats) >= 2
    ranked = sorted(result["trials"], key=lambda trial: -trial["tokens_per_s_per_device"])
    rows = [line.split() for line in done.stdout.splitlines() if re.match(r" +\d  mb", line)]
    assert [int(row[0]) for row in rows] == [trial["number"] for trial in ranked]
    best, baseline = result["best"], result["baseline"]
    assert best in result["finalists"]
    assert baseline["number"] == 1  # It follows the favourite.
    speedup = best["tokens_per_s_per_device"] / baseline["tokens_per_s_per_device"]
    assert f"Speed-up: {speedup:.2f}x" in done.stdout
    assert all(trial["peak_gib"] <= 5 / 1024 for trial in ranked)


def test_the_winner_has_one_speed_in_the_terminal_the_json_the_report_the_table_and_mlflow(
    swept, monkeypatch
):
    folder, done = swept
    result = result_in(folder)
    number, speed = result["best"]["number"], result["best"]["tokens_per_s_per_device"]
    assert result["best"] == result["trials"][number]
    assert speed != result["best"]["single_runs"][0]["tokens_per_s_per_device"]

    [row] = re.findall(rf"^ +{number}  mb.*?  +([\d,]+)  .* winner", done.stdout, re.MULTILINE)
    [verdict] = re.findall(r"([\d,]+) tokens/s/device", done.stdout)
    report = Dom((folder / result["out"] / "report.html").read_text())
    tile = report.texts[report.texts.index("tokens/s/device") - 1]
    finalist, trial = (row for row in report.rows if row[0] == str(number))
    assert {row, verdict, tile, finalist[2], trial[3]} == {f"{speed:,.0f}"}

    figures = map(json.loads, report.data)
    speed_charts = [chart for chart in figures if "tokens/s" in str(chart["layout"]["yaxis"])]
    traces = [trace for chart in speed_charts for trace in chart["data"]]
    assert [trace["y"] for trace in traces if trace["name"] == "winner"] == [[speed]] * 3

    with (folder / result["out"] / "runs.csv").open() as table:
        assert float(list(csv.DictReader(table))[number]["tokens_per_s_per_device"]) == speed

    monkeypatch.chdir(folder)
    client = Tracking.from_environment().client()
    runs = client.search_runs([client.get_experiment_by_name("autotune").experiment_id])
    metrics = {run.data.tags.get("role"): run.data.metrics for run in runs}
    assert metrics["sweep"]["tokens_per_s_per_device"] == speed
    assert metrics["winner"]["tokens_per_s_per_device"] == speed
    assert metrics["winner"]["final_tokens_per_s_per_device"] == speed


def test_the_same_command_again_runs_nothing_and_prints_one_json_document(swept):
    folder, _ = swept
    before = result_in(folder)
    done = autotune(*SWEEP, "--json", "search.trials=3", cwd=folder)
    assert "Starting the workers" not in done.stderr
    assert json.loads(done.stdout) == before
    assert before["best"].keys() >= ENTRY_KEYS
    assert all(trial.keys() >= ENTRY_KEYS | {"number", "status"} for trial in before["trials"])


@pytest.mark.heavy
def test_the_commands_to_type_next_work(swept, here, fake_ray):
    folder, done = swept
    shutil.copytree(folder / "sweeps", here / "sweeps", ignore=shutil.ignore_patterns("ml*"))
    others, _, verdict = done.stdout.partition("Other commands:")[2].partition("\n\n")
    lines = [line.strip() for line in (*others.splitlines(), verdict.splitlines()[-1])]
    commands = [shlex.split(line) for line in lines if line and not line.startswith("#")]
    # Whether it offers more repeats, or a plan with its lessons, depends on the machine.
    commands = [command for command in commands if "search.repeats" not in command[-1]]
    torchrun, export, *plans, _, search_further, train = commands

    def output_of(command):
        process = subprocess.run([*command, "--json"], capture_output=True, check=True, timeout=600)
        return json.loads(process.stdout)

    def output_in_process(command):
        assert command[0] == export[0]  # the program, which `export` runs for real
        return json.loads(in_process(*command[1:], "--json").stdout)

    through_ray = output_in_process(train)
    through_torchrun = output_of(torchrun)
    assert (
        through_ray["recipe"] == through_torchrun["recipe"] == result_in(folder)["best"]["recipe"]
    )
    assert [step["loss"] for step in through_ray["steps"]] == [
        step["loss"] for step in through_torchrun["steps"]
    ]
    assert output_of(export)["recipe"] == through_torchrun["recipe"]
    assert len(through_torchrun["steps"]) == 100
    assert through_torchrun["steps"][-1]["loss"] < through_torchrun["steps"][0]["loss"] - 0.5

    assert len(plans) == bool(result_in(folder)["lessons"])
    assert all(output_in_process(plan) for plan in plans)

    trials = output_in_process(search_further)["trials"]
    first_runs = [trial["single_runs"][0] for trial in result_in(folder)["trials"]]
    assert [trial["single_runs"][0] for trial in trials[:3]] == first_runs
    assert len({json.dumps(trial["recipe"]) for trial in trials}) == len(trials) == 6


@pytest.mark.heavy
def test_the_ui_serves_the_runs_and_stops_cleanly(swept):
    with running("ui", cwd=swept[0]) as ui:
        server, _, page = ui.stdout.readline().strip().partition("/#/")
        assert server.startswith("http://127.0.0.1:")
        query = json.dumps({"experiment_ids": [page.split("/")[1]]}).encode()
        request = Request(
            f"{server}/api/2.0/mlflow/runs/search", query, {"Content-Type": "application/json"}
        )
        assert len(json.load(build_opener(ProxyHandler({})).open(request))["runs"]) == 1 + 3
        started = ui.children(recursive=True)
        ui.terminate()
        assert ui.wait(60) == 130
        assert still_running(started) == []


@pytest.mark.heavy
def test_the_link_opens_the_trials_in_a_browser_to_sort_filter_and_compare(swept):
    result = result_in(swept[0])
    fastest_first = sorted(result["trials"], key=lambda trial: -trial["tokens_per_s_per_device"])
    numbers = [result["best"]["number"], *result["tied"]]
    numbers += [trial["number"] for trial in fastest_first if trial["number"] not in numbers]

    def names(url):
        return [text for text in opened(url)[0].texts if re.match(r"\d\d mb", text)]

    with running("ui", result["out"], cwd=swept[0]) as ui:
        link = ui.stdout.readline().strip()
        page, _ = opened(link)
        listed = [text for text in page.texts if re.match(r"\d\d mb", text)]
        assert [int(name[:2]) for name in listed] == numbers
        assert listed[0].endswith("★ winner")
        assert {
            Path(result["out"]).name,
            "tokens_per_s_per_device",
            "peak_gib",
            "status",
            "winner",
        } <= {*page.texts}

        filtered_by = link.partition("&")[0] + "&orderByKey=metrics.%60peak_gib%60&searchFilter="
        assert sorted(names(filtered_by + quote("tags.status = 'ok'"))) == sorted(listed)
        assert names(filtered_by + quote("tags.status = 'oom'")) == []

        links = (attributes.get("href", "") for _, attributes in page.tags)
        matches = (re.search(r"/runs/(\w{32})", href) for href in links)
        run_ids = list(dict.fromkeys(match[1] for match in matches if match))
        server, _, path = link.partition("/#/")
        experiment_ids = [path.split("/")[1]]
        query = f"runs={quote(json.dumps(run_ids))}&experiments={quote(json.dumps(experiment_ids))}"
        comparison, _ = opened(f"{server}/#/compare-runs?{query}")
        assert {*listed, "micro_batch", "tokens_per_s_per_device"} <= {*comparison.texts}

        started = ui.children(recursive=True)
        ui.kill()  # even so it leaves no server behind
        assert started
        assert still_running(started) == []


def test_the_report_is_in_mlflow_too_and_is_the_same_when_written_again(swept, tmp_path):
    folder, done = swept
    report = Path(result_in(folder)["out"], "report.html")
    assert f"Report:   {report}" in done.stdout
    [logged] = folder.glob("sweeps/mlartifacts/**/report.html")
    rewritten = tmp_path / "report.html"
    assert in_process("report", f"out={tmp_path}", cwd=folder).stdout.strip() == str(rewritten)
    assert (folder / report).read_bytes() == logged.read_bytes() == rewritten.read_bytes()


@pytest.mark.heavy
def test_a_cluster_that_does_not_answer_is_an_error_at_once(here):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = autotune(*GRID_SWEEP, f"ray.address=127.0.0.1:{unused.getsockname()[1]}", status=1)
    assert "cannot be joined" in done.stderr
    assert result_in(here)["stop_reason"] == "error"


@pytest.mark.parametrize(
    ("stop", "everyone"),
    [
        pytest.param(signal.SIGINT, False, id="Ctrl-C"),
        pytest.param(
            signal.SIGTERM,
            True,
            id="a scheduler's SIGTERM to every process",
            marks=pytest.mark.heavy,
        ),
        pytest.param(signal.SIGHUP, False, id="a closed terminal", marks=pytest.mark.heavy),
        pytest.param(signal.SIGKILL, False, id="SIGKILL", marks=pytest.mark.heavy),
    ],
)
def test_a_stopped_sweep_leaves_no_worker_and_resumes(here, fake_ray, stop, everyone):
    (here / "wait").touch()
    words = [*GRID_SWEEP, "trainer.entry=support.trainers.waits_while_told"]
    environment = {**os.environ, "WAIT_FILE": str(here / "wait")}
    with running(*words, env=environment) as sweep:
        assert any(line.startswith("trial 1:") for line in sweep.stderr)
        started = sweep.children(recursive=True)
        [rank] = [process for process in started if "RankActor" in process.name()]
        ray_folder = Path(rank.environ()["AUTOTUNE_RAY_FOLDER"])
        assert ray_folder.is_dir()
        if stop == signal.SIGKILL:
            rank.send_signal(signal.SIGSTOP)  # such a rank cannot notice that its driver is gone
        recipients = [sweep, *started] if everyone else [sweep]
        for process in recipients:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(stop)
        if stop != signal.SIGKILL:
            assert sweep.wait(60) == 130
            assert json.load(sweep.stdout)["best"]["number"] == 0
            assert result_in(here)["stop_reason"] == "interrupted"
        assert still_running(started) == []
    assert not ray_folder.exists()

    (here / "wait").unlink()
    trials = json.loads(in_process(*words, env=environment).stdout)["trials"]
    assert sorted(trial["recipe"]["micro_batch"] for trial in trials) == [1, 2, 4, 8]
    assert [trial["number"] for trial in trials] == [0, 2, 3, 4]


@pytest.mark.heavy
def test_a_sweep_whose_ray_was_stopped_first_still_stops_on_sigterm(here):
    (here / "wait").touch()
    words = [*GRID_SWEEP, "trainer.entry=support.trainers.waits_while_told"]
    with running(*words, env={**os.environ, "WAIT_FILE": str(here / "wait")}) as sweep:
        assert any(line.startswith("trial 1:") for line in sweep.stderr)
        started = sweep.children(recursive=True)
        # A head that is only half gone may still answer, with an error that ends the sweep.
        sweep.suspend()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.5)
        sweep.resume()
        time.sleep(2)  # by now it asks a head that is gone for new workers
        sweep.terminate()
        assert sweep.wait(45) == 130
        assert json.load(sweep.stdout)["best"]["number"] == 0
        assert still_running(started) == []


@pytest.mark.heavy
def test_a_stop_that_comes_as_ray_shuts_down_still_gives_the_result(here):
    program = f"""
import os, sys, time
from unittest import mock
from autotune.cli.main import main
from autotune.tuning.runners.ray.connection import prepare_environment

def stopped(*_):
    from ray._private import utils, worker

    # Ray holds a repeated notice back until its shutdown ends, which is after the result here.
    gcs_client = worker.global_worker.gcs_client
    for _ in range(2):
        utils.publish_error_to_driver("node_removed", "A node is gone.", gcs_client)
    while not any(notice.count for notice in worker.stdout_deduplicator.recent.values()):
        time.sleep(0.05)
    os.kill(os.getpid(), {signal.SIGTERM.value})
    time.sleep(60)

prepare_environment(None)
with mock.patch("ray.shutdown", stopped):
    status = main()
sys.exit(status)
"""
    words = [*GRID_SWEEP, "trainer.entry=support.trainers.made_up_steps", "search.trials=1"]
    done = subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 130, done.stderr
    result = json.loads(done.stdout)
    assert (result["stop_reason"], result["best"]["number"]) == ("interrupted", 0)
    assert "A node is gone." in done.stderr
