"""The environment, options and fixtures that all tests share."""

import gc
import json
import os
import shutil
from collections import Counter
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from support.ranks import Ranks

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
for name in [name for name in os.environ if name.endswith("_ALLOC_CONF")]:  # estimates read these
    del os.environ[name]
# The processes outnumber the cores, so an idle thread that spins takes another test's time.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
# Otherwise every process that compiles first tries the CPU's instruction sets in new Pythons.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
# Hundreds of processes import the same modules. With this set, each would compile them all again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Workers import the trainers in support/ by their dotted names.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run the tests marked heavy")
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="with --heavy, every case of the trainer's large grids",
    )
    parser.addoption(
        "--technique",
        action="append",
        type=Path,
        help="a plug-in's file, which the contract suite tests in place of the examples",
    )
    parser.addoption(
        "--technique-settings",
        default="",
        help="what the contract suite's small jobs need for that plug-in, such as model.hidden=128",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        exhaustive = [item for item in items if item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=exhaustive)
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    # Each of xdist's workers takes a whole file at a time. With the trainer's slow files before its
    # quick ones, both end at about the same time.
    heavy_tests = Counter(item.path for item in items if item.get_closest_marker("heavy"))
    items.sort(key=lambda item: (_tests_the_trainer(item), -heavy_tests[item.path]))
    # The collected tests and their imports live to the end, so the garbage collector skips them.
    gc.freeze()
    gc.set_threshold(20_000)


def _tests_the_trainer(item):
    return item.path.parent.name == "trainers"


def pytest_runtest_setup(item):
    if item.get_closest_marker("heavy") and not item.config.getoption("--heavy"):
        pytest.skip("run with --heavy")


@pytest.fixture(scope="session", autouse=True)
def configs_read_here():
    """Have transformers read configs in this process. Importing it anew for each takes seconds."""

    def ask(request):
        from autotune.trainers.profiling.answers import answer

        return json.loads(json.dumps(answer(**json.loads(request))))

    with mock.patch("autotune.inputs.huggingface.reader.ask", ask):
        yield


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks(8)
    yield pool
    pool.close()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Return an empty current folder, with a name that trips careless quoting."""
    folder = tmp_path / "my runs é (1)%20?"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def empty_mlflow_store(tmp_path_factory):
    from autotune.storage.mlflow.tracking import EMBEDDED_STORE, Tracking

    with chdir(tmp_path_factory.mktemp("mlflow")):
        Tracking.from_environment().client()
        return EMBEDDED_STORE.absolute()


@pytest.fixture
def quick_mlflow(empty_mlflow_store, monkeypatch):
    """Make a new embedded MLflow store a copy of an empty one. It saves seconds of migrations."""
    from autotune.storage.mlflow.tracking import EMBEDDED_STORE, Tracking

    real_client = Tracking.client

    def client(tracking):
        if tracking.embedded and not EMBEDDED_STORE.exists():
            EMBEDDED_STORE.parent.mkdir(exist_ok=True)
            shutil.copy(empty_mlflow_store, EMBEDDED_STORE)
        return real_client(tracking)

    monkeypatch.setattr(Tracking, "client", client)


@pytest.fixture
def fake_ray(quick_mlflow, monkeypatch):
    """Give this process's sweeps their ranks from support/fake_ray.py, with no Ray instance."""
    from support.fake_ray import FakeRay

    cluster = FakeRay()
    cluster.install(monkeypatch)
    with mock.patch.dict(os.environ):  # a sweep sets Ray's variables
        yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def made_project(tmp_path_factory):
    from support.fine_tuning import make_project

    return make_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(made_project, tmp_path, monkeypatch, quick_mlflow):
    """Return a current folder with a user's fine-tuning scripts, configs, data and model."""
    folder = shutil.copytree(made_project, tmp_path / "my project é")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def user(project):
    """Return the variables of a user whose environment has TRL and DeepSpeed."""
    from support.fine_tuning import environment

    return environment("trl", project)
