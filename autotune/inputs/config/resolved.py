"""Resolve settings to the config that `autotune config` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """This is a config with every setting's final value."""

    sections: dict[str, Any]
    parameters: int
    """The number of the model's parameters."""
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        """Return what `config --json` prints."""
        return self.sections

    def to_yaml(self) -> str:
        """Return the text of a config file, which any command takes as its first setting."""
        return f"# {self.parameters:,} parameters\n{OmegaConf.to_yaml(self.sections)}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Have a notebook show the YAML, and not every setting on one line."""
        printer.text(self.to_yaml())


def resolve_config(words: Sequence[str], config_dir: Path | None) -> ResolvedConfig:
    """Return the config that a sweep with these settings would have."""
    request = load_request(words, config_dir=config_dir, for_sweep=True)
    return ResolvedConfig(
        sections=to_config(request),
        parameters=request.problem.model.parameters,
        notes=request.notes,
    )
