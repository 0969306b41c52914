"""These commands show what there is: reports, the MLflow UI, a config and the presets."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.api.settings import AnyPath, Settings, optional_path, words_alone, words_and_command
from autotune.inputs.config.preset_listing import PresetListing, list_presets
from autotune.inputs.config.resolved import ResolvedConfig, resolve_config

if TYPE_CHECKING:
    from autotune.display.mlflow_ui import MlflowUi


@dataclass(frozen=True)
class Report:
    """This is what `report` returns."""

    out: Path
    """The HTML file that was written."""

    def to_json(self) -> dict[str, str]:
        """Return what `report --json` prints."""
        return {"out": str(self.out)}


def report(*settings: Settings, config_dir: AnyPath | None = None, **named: object) -> Report:
    """Write the HTML page of a sweep's folder, of a plan's settings, or else of the latest sweep.

    >>> report(model="llama3-8b", cluster="h100", out="plan.html").out
    """
    from autotune.display.report.write import write_report  # here, since it imports plotly

    words, command = words_and_command(settings, named)
    return Report(write_report(words, command=command, config_dir=optional_path(config_dir)))


def ui(sweep: AnyPath | None = None, *, port: int | None = None) -> "MlflowUi":
    """Start the MLflow UI on loopback, and return once it answers. `stop()` ends it.

    >>> with ui("sweeps/mine") as server:
    ...     webbrowser.open(server.link)
    """
    from autotune.display.mlflow_ui import MlflowUi

    return MlflowUi(optional_path(sweep), port)


def config(
    *settings: Settings, config_dir: AnyPath | None = None, **named: object
) -> ResolvedConfig:
    """Return the composed config, with every setting's final value.

    >>> config(model="llama3-8b", cluster="h100").sections["job"]["seq_len"]
    """
    return resolve_config(words_alone(settings, named), optional_path(config_dir))


def presets(group: str | None = None, *, config_dir: AnyPath | None = None) -> PresetListing:
    """Return the presets of each config group, or of one.

    >>> list(presets("model").groups["model"])
    """
    return list_presets(group, optional_path(config_dir))
