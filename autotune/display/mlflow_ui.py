"""Open the sweeps' runs in the MLflow UI."""

import atexit
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from autotune.schema.errors import AutotuneError, BadInput
from autotune.storage.manifest import read_manifest
from autotune.storage.mlflow.tracking import (
    EMBEDDED_STORE,
    EXPERIMENT,
    Tracking,
    without_credentials,
)
from autotune.storage.mlflow.ui_server import HOST, choose_port, ui_server
from autotune.storage.mlflow.view import save_view
from autotune.tuning.runners.command import supervisor


class MlflowUi:
    """This is an MLflow UI that answers at `link`, until `stop` or the end of this process.

    A tracking server has a UI of its own, so for one there is only the link, and nothing to stop.
    """

    def __init__(self, sweep: Path | None = None, port: int | None = None) -> None:
        """Start the UI. The link opens that sweep's trials, or else the latest sweep's."""
        self._cleanup = ExitStack()
        self._server: subprocess.Popen[bytes] | None = None
        tracking = Tracking.from_environment()
        runs_table = _runs_table_path(tracking, sweep)
        if tracking.is_server:
            self.link = tracking.address + runs_table
            return
        port = choose_port(port)
        self._server = self._cleanup.enter_context(ui_server(tracking, port, supervisor.supervised))
        self.link = f"http://{HOST}:{port}{runs_table}"
        # This also keeps the server going for a caller who holds on to the link alone.
        atexit.register(self.stop)

    def wait(self) -> None:
        """Wait for the server to end, and raise AutotuneError if it fails."""
        if self._server is None:
            return
        assert self._server.stdout is not None
        # The supervisor prints the server's exit status.
        status = int(self._server.stdout.read() or self._server.wait())
        if status != 0:
            raise AutotuneError(f"The MLflow UI stopped with status {status}.")

    def stop(self) -> None:
        """End the server, if it still runs."""
        atexit.unregister(self.stop)
        self._server = None
        self._cleanup.close()

    def __enter__(self) -> Self:
        """Return the UI, which stops at the end of the `with` block."""
        return self

    def __exit__(self, *error: object) -> None:
        """Stop the UI."""
        self.stop()

    def __repr__(self) -> str:
        """Return the link, for a notebook or a prompt to show."""
        return f"<MlflowUi: {self.link} >"


def _runs_table_path(tracking: Tracking, sweep: Path | None) -> str:
    """Return the part of the link, after the server's address, that opens the trials."""
    sweep_id = read_manifest(sweep, suggestion="Name a sweep's folder.").id if sweep else None
    if tracking.embedded and not EMBEDDED_STORE.exists():
        raise BadInput(
            f"There is no {EMBEDDED_STORE} here. "
            "Run `autotune sweep` first, or go to where you ran it."
        )
    shown_uri = without_credentials(tracking.uri)
    try:
        client = tracking.client()
        experiment = client.get_experiment_by_name(EXPERIMENT)
    except Exception as error:  # The store, its driver and the network may raise anything.
        raise AutotuneError(
            f"MLflow at {shown_uri} cannot be read: {without_credentials(str(error))}"
        ) from error
    if experiment is None:
        raise BadInput(f"MLflow at {shown_uri} has no sweeps yet. Run `autotune sweep` first.")
    # Without the workflow type, MLflow opens its GenAI overview.
    path = f"/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"
    try:
        view = save_view(client, experiment.experiment_id, sweep_id)
    except Exception:  # A user who may only read the store still gets the default table.
        return path
    if sweep and not view:
        raise BadInput(
            f"MLflow at {shown_uri} has no trial of {sweep}. "
            f"`autotune sweep {sweep}` fills them in."
        )
    return f"{path}&viewStateShareKey={view}" if view else path
