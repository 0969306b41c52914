"""Find the plug-ins that a config names. Nothing else is read, and no code is run."""

from pathlib import Path

from autotune.inputs.config.axes import as_list
from autotune.inputs.config.keys import Config
from autotune.schema.errors import BadInput
from autotune.schema.plugin import Plugin


def named_plugins(config: Config, config_dir: Path | None) -> tuple[Plugin, ...]:
    """Return the plug-ins that `recipe.technique` and the cases name."""
    names = as_list(config["recipe"].get("technique"))
    for text in config["cases"].values():
        words = str(text).split()
        names = names + [word.split("=")[1] for word in words if "recipe.technique=" in word]
    return tuple(_found(name, config_dir) for name in dict.fromkeys(names) if name)


def _found(name: str, config_dir: Path | None) -> Plugin:
    if config_dir is None or not (config_dir / f"{name}.py").is_file():
        raise BadInput(f"recipe.technique={name} needs a file {name}.py in --config-dir.")
    path = config_dir.resolve() / f"{name}.py"
    return Plugin(name=name, path=str(path), source=path.read_text(encoding="utf-8-sig"))
