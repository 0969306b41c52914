"""This module finds MLflow's store, and makes a client that reports to nobody else."""

import os
import re
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL

from autotune.storage.location import SWEEPS

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "autotune"
EMBEDDED_STORE = SWEEPS / "mlflow.db"
ARTIFACTS = SWEEPS / "mlartifacts"


@dataclass(frozen=True)
class Tracking:
    """This is an MLflow store: the user's own, or one that is embedded in the `sweeps` folder."""

    uri: str
    embedded: bool

    @classmethod
    def from_environment(cls) -> "Tracking":
        """Return the store that MLFLOW_TRACKING_URI names, or else the embedded one."""
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            return cls(uri, embedded=False)
        return cls(_sqlite_uri(EMBEDDED_STORE), embedded=True)

    @property
    def is_server(self) -> bool:
        """Whether the store is reached through a tracking server."""
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def address(self) -> str:
        """The URL without credentials. The server must have answered, so that it is well formed."""
        parts = urlsplit(self.uri)
        host = parts.netloc.rpartition("@")[2]
        return parts._replace(netloc=host, query="").geturl().rstrip("/")

    @property
    def artifact_folder(self) -> Path | None:
        """The folder for artifacts, or None for a server, which chooses its own."""
        return None if self.is_server else ARTIFACTS.absolute()

    def client(self) -> "MlflowClient":
        """Return a client of the store, which is created if it is embedded and missing."""
        configure_mlflow()
        from mlflow import MlflowClient

        if self.embedded and EMBEDDED_STORE.exists():
            _follow_move()
        elif self.embedded:
            _create_embedded_store()
        # With MLflow's own count of retries, a database that is down costs minutes.
        with mock.patch("mlflow.store.db.utils.MAX_RETRY_COUNT", 1):
            return MlflowClient(self.uri)


def configure_mlflow() -> None:
    """Set the variables that MLflow reads when it is imported. A UI server inherits them."""
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    # By default one call to a server that is down blocks for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")


def _create_embedded_store() -> None:
    """Build the store aside and then rename it, since one that is half built never opens again."""
    from mlflow import MlflowClient

    SWEEPS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SWEEPS, prefix=".new-") as scratch:
        draft = Path(scratch, "mlflow.db")
        MlflowClient(_sqlite_uri(draft)).search_experiments()
        if not EMBEDDED_STORE.exists():
            draft.rename(EMBEDDED_STORE)


def _sqlite_uri(path: Path) -> str:
    return URL.create("sqlite", database=str(path.absolute())).render_as_string()


def _follow_move() -> None:
    """Point the embedded store at the artifacts beside it.

    MLflow stores their absolute paths, so a copy of the folder would write into the original.
    """
    here = ARTIFACTS.absolute().as_uri()
    query = (
        "SELECT experiment_id, artifact_location FROM experiments "
        "WHERE name = ? AND artifact_location != ?"
    )
    with closing(sqlite3.connect(EMBEDDED_STORE)) as store, store:
        for experiment_id, there in store.execute(query, (EXPERIMENT, here)).fetchall():
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                store.execute(
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?) "
                    "WHERE experiment_id = ?",
                    (there, here, experiment_id),
                )


def without_credentials(text: str) -> str:
    """Return the text without the credentials that are in MLFLOW_TRACKING_URI.

    An error may quote the URI whole or in part, and a password in it may not have been escaped.
    """
    after_scheme = os.environ.get("MLFLOW_TRACKING_URI", "").partition("://")[2]
    user_info, _, location = after_scheme.rpartition("@")
    query = location.partition("?")[2]
    if user_info:
        text = text.replace(f"{user_info}@", "")
    if query:
        text = text.replace(f"?{query}", "")
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)

    password = user_info.partition(":")[2] or user_info  # a token comes without a user's name
    secrets = [
        password,
        *re.split(r"[/?#@]", password),
        *re.findall(r"(?i)(?:password|token)=([^&]+)", query),
    ]
    for secret in filter(None, secrets):
        for form in (secret, unquote(secret)):
            # It is masked only where no letter or digit adjoins it.
            text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", "***", text)
    return text
