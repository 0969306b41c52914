"""Load the requests of `train` and `calibrate`, for which cluster=local may be a node of Ray's."""

from collections.abc import Sequence
from pathlib import Path

from autotune.inputs.config.request import load_request
from autotune.schema.request import Request
from autotune.tuning.runners.ray.discovery import ray_gpu_node


def load_train_request(words: Sequence[str], config_dir: Path | None) -> Request:
    """Return the request to train one recipe. A sweep's folder stands for its winner."""
    return load_request(
        words, config_dir=config_dir, one_recipe=True, trains=True, find_ray_node=ray_gpu_node
    )


def load_calibration_request(words: Sequence[str], config_dir: Path | None) -> Request:
    """Return the request to calibrate a cluster, which by default is this machine."""
    has_saved_config = any("=" not in word for word in words)
    if not has_saved_config and not any(word.startswith("cluster=") for word in words):
        words = ["cluster=local", *words]  # The default cluster is the demo's.
    return load_request(
        words, config_dir=config_dir, cached_rates=False, find_ray_node=ray_gpu_node
    )
