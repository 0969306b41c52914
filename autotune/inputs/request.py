"""From command-line words to a Request, and from a Request back to a config that gives the same one."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune.inputs.axes import AUTO, build_axes
from autotune.inputs.clusters import build_cluster
from autotune.inputs.compose import Config, compose_config, escaped
from autotune.inputs.overrides import parse_overrides
from autotune.inputs.presets import find_presets
from autotune.inputs.typed import build, convert, convert_fields, exact_size, require_keys
from autotune.rules.jobs import check_job
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.request import Framework, RaySettings, Request, SearchSettings, TrainerSettings
from autotune.schema.text import read_training_text

CONFIG = "config.yaml"  # in a sweep's folder
BEST_CONFIG = "best.yaml"

AUTO_SEQ_LEN_ON_CPU = 128
AUTO_SEQ_LEN_ON_GPU = 4096
AUTO_SEQUENCES_PER_DEVICE = 8


def load_request(words: Sequence[str], *, config_dir: Path | None = None, one_recipe: bool = False) -> Request:
    """The first word may be a saved config or a sweep's folder.

    With `one_recipe`, a folder stands for its winner, and a list of values is refused.
    """
    saved = None
    if words and _exists(words[0]):
        saved, words = Path(words[0]), words[1:]
        if saved.is_dir():
            saved, words = saved / (BEST_CONFIG if one_recipe else CONFIG), [f"out={saved}", *words]
    presets = find_presets(config_dir)
    overrides = parse_overrides(words, presets, saved)
    for key, value in overrides.values.items():
        if one_recipe and key.startswith("recipe.") and isinstance(value, list) and len(value) > 1:
            raise BadInput(f"{key} has several values, and this command runs one recipe. `autotune sweep` searches.")
    composed = compose_config(overrides, presets, config_dir)
    config = composed.config

    require_keys("search", config["search"], ["trials", "min_fit_probability"])
    require_keys("trainer", config["trainer"], ["entry", "steps", "warmup_steps"])
    ray = build(RaySettings, "ray", config["ray"])
    trainer = build(TrainerSettings, "trainer", config["trainer"])
    model = _build_model(config["model"])
    cluster, cluster_notes = build_cluster(config["cluster"], presets, here=ray.address is None)
    problem = Problem(model=model, job=_build_job(config["job"], model, cluster), cluster=cluster)
    check_job(problem)
    axes, axis_notes = build_axes(config["recipe"], cluster, emulate=trainer.emulate)
    return Request(
        problem=problem,
        axes=axes,
        framework=build(Framework, "framework", config["framework"]),
        search=build(SearchSettings, "search", config["search"]),
        trainer=trainer,
        ray=ray,
        out=convert("out", config["out"], str | None),
        text=read_training_text(problem.job.data),
        notes=(*composed.notes, *cluster_notes, *axis_notes),
    )


def _exists(word: str) -> bool:
    try:
        return bool(word) and Path(word).exists()
    except OSError:  # an override can be longer than any file's name
        return False


def _build_model(section: dict[str, Any]) -> Model:
    require_keys("model", section, ["layers", "hidden", "heads", "ffn_hidden", "vocab"])
    stated = {key: value for key, value in section.items() if value is not None or key not in ("kv_heads", "head_dim")}
    values = convert_fields(Model, "model", stated)
    hidden, heads = values["hidden"], values["heads"]
    require_positive("model", hidden=hidden, heads=heads)
    if "head_dim" not in values and hidden % heads:
        raise BadInput(f"model.heads={heads} must divide model.hidden={hidden}, unless model.head_dim is set.")
    return Model(**{"kv_heads": heads, "head_dim": hidden // heads, **values})


def _build_job(section: dict[str, Any], model: Model, cluster: Cluster) -> Job:
    values = dict(section)
    if values["seq_len"] == AUTO:
        usual = AUTO_SEQ_LEN_ON_CPU if cluster.platform == "cpu" else AUTO_SEQ_LEN_ON_GPU
        values["seq_len"] = min(usual, model.learned_positions or usual, model.sliding_window or usual)
    if values["global_batch"] == AUTO:
        values["global_batch"] = AUTO_SEQUENCES_PER_DEVICE * cluster.devices
    if isinstance(values["data"], str):
        values["data"] = str(Path(values["data"]).expanduser().absolute())
    return build(Job, "job", values)


def to_config(request: Request) -> Config:
    """Every setting with its final value. Nothing is left to detect or download."""
    problem = request.problem
    cluster = {key.removesuffix("_bytes"): value for key, value in asdict(problem.cluster).items()}
    sections = {
        "model": asdict(problem.model),
        "job": asdict(problem.job),
        "cluster": cluster | {"memory": exact_size(cluster["memory"]), "formats": list(cluster["formats"])},
        "framework": asdict(request.framework),
        "recipe": {
            field: AUTO if values is None else list(values) if len(values) > 1 else values[0]
            for field, values in request.axes.items()
        },
        "search": asdict(request.search),
        "trainer": asdict(request.trainer),
        "ray": asdict(request.ray),
    }
    config = {name: {key: escaped(value) for key, value in section.items()} for name, section in sections.items()}
    return {**config, "out": escaped(request.out)}
