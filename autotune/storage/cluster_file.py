"""A cluster file describes a cluster whole, for `cluster=` to read."""

from omegaconf import OmegaConf

from autotune.inputs.config.clusters import cluster_section
from autotune.inputs.config.values import escaped
from autotune.schema.cluster import Cluster


def cluster_yaml(cluster: Cluster) -> str:
    """Return the YAML text that reads back as this cluster."""
    section = cluster_section(cluster)
    if cluster.devices_per_node == cluster.devices == 1:
        del section["devices_per_node"]  # it is left to the catalogue, for a job that has more
    stated = {key: escaped(value) for key, value in section.items() if value not in (None, {})}
    return OmegaConf.to_yaml(stated)
