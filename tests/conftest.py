import os
from collections import defaultdict
from pathlib import Path

import pytest

from support.ranks import Ranks

LARGE_GRID, STRIDE = 15, 5

# Set before anything imports Ray or MLflow, and inherited by every process that a test starts.
os.environ.update(
    AUTOTUNE_CACHE_DIR="",  # no test reads or writes the user's cache
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled",
)
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Workers import the trainers in support/ by their dotted names.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run the tests marked heavy")
    parser.addoption("--exhaustive", action="store_true", help="with --heavy, every case of the trainer's large grids")


def pytest_collection_modifyitems(config, items):
    """In full these grids take two cores over an hour. The stride is prime, so that it meets every model."""
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("heavy") and item.path.parent.name == "trainers":
            grids[item.path, item.originalname].append(item)
    for cases in () if config.getoption("--exhaustive") else grids.values():
        for index, item in enumerate(cases):
            if len(cases) > LARGE_GRID and index % STRIDE:
                item.add_marker(pytest.mark.skip(reason="run with --heavy --exhaustive"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("heavy") and not item.config.getoption("--heavy"):
        pytest.skip("run with --heavy")


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks(8)
    yield pool
    pool.close()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty current folder, with a name that trips careless quoting."""
    folder = tmp_path / "my runs é (1)%20?"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder
