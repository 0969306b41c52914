"""Where MLflow keeps the runs, and a client that reports to nobody else."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import URL

from autotune.results.folder import SWEEPS

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "autotune"
EMBEDDED_STORE = SWEEPS / "mlflow.db"


@dataclass(frozen=True)
class Tracking:
    uri: str
    embedded: bool

    @classmethod
    def from_environment(cls) -> "Tracking":
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            return cls(uri, embedded=False)
        return cls(URL.create("sqlite", database=str(EMBEDDED_STORE.absolute())).render_as_string(), embedded=True)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def artifact_folder(self) -> Path | None:
        """A server chooses its own."""
        return None if self.is_server else (SWEEPS / "mlartifacts").absolute()

    def client(self) -> "MlflowClient":
        # MLflow reads these on import. A UI server inherits them.
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # By default one call to a server that is down blocks for four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        from mlflow import MlflowClient

        if self.embedded:
            SWEEPS.mkdir(exist_ok=True)
        return MlflowClient(self.uri)


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
