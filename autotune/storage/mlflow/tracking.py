"""Where MLflow keeps the runs, and a client that reports to nobody else."""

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
    uri: str
    embedded: bool

    @classmethod
    def from_environment(cls) -> "Tracking":
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            return cls(uri, embedded=False)
        return cls(_sqlite_uri(EMBEDDED_STORE), embedded=True)

    @property
    def is_server(self) -> bool:
        return self.uri.startswith(("http://", "https://", "databricks"))

    @property
    def address(self) -> str:
        """Of a server that has answered, so its URI is well formed. It has no credentials."""
        parts = urlsplit(self.uri)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().rstrip("/")

    @property
    def artifact_folder(self) -> Path | None:
        """A server chooses its own."""
        return None if self.is_server else ARTIFACTS.absolute()

    def client(self) -> "MlflowClient":
        # MLflow reads these on import. A UI server inherits them.
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # By default one call to a server that is down blocks for four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        from mlflow import MlflowClient

        if self.embedded and EMBEDDED_STORE.exists():
            _follow_move()
        elif self.embedded:
            # Built aside and then renamed, since a store that is interrupted while it is built never opens again.
            SWEEPS.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=SWEEPS, prefix=".new-") as scratch:
                MlflowClient(_sqlite_uri(Path(scratch, "mlflow.db"))).search_experiments()
                if not EMBEDDED_STORE.exists():
                    Path(scratch, "mlflow.db").rename(EMBEDDED_STORE)
        with mock.patch(
            "mlflow.store.db.utils.MAX_RETRY_COUNT", 1
        ):  # or a database that is down costs minutes
            return MlflowClient(self.uri)


def _sqlite_uri(path: Path) -> str:
    return URL.create("sqlite", database=str(path.absolute())).render_as_string()


def _follow_move() -> None:
    """MLflow stores artifacts' absolute paths, so a copy of the folder would write into the original."""
    here = ARTIFACTS.absolute().as_uri()
    with closing(sqlite3.connect(EMBEDDED_STORE)) as store, store:
        query = "SELECT experiment_id, artifact_location FROM experiments WHERE name = ? AND artifact_location != ?"
        for experiment, there in store.execute(query, (EXPERIMENT, here)).fetchall():
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                update = (
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?) WHERE experiment_id = ?"
                )
                store.execute(update, (there, here, experiment))


def without_credentials(text: str) -> str:
    """An error may quote the tracking URI whole or in part, and a password in it may not have been escaped."""
    user, _, place = os.environ.get("MLFLOW_TRACKING_URI", "").partition("://")[2].rpartition("@")
    query = place.partition("?")[2]
    for part in filter(None, [user and f"{user}@", query and f"?{query}"]):
        text = text.replace(part, "")
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    password = user.partition(":")[2] or user  # a token stands alone
    secrets = [
        password,
        *re.split(r"[/?#@]", password),
        *re.findall(r"(?i)(?:password|token)=([^&]+)", query),
    ]
    for secret in secrets:
        for form in filter(None, (secret, unquote(secret))):
            text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", "***", text)
    return text
