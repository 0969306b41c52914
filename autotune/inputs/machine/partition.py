"""Ask Slurm which GPUs a partition's nodes have, since a login node cannot see them."""

import re
import subprocess
from typing import NamedTuple

QUERY = ("sinfo", "--noheader", "--all", "--format=%P|%G")
QUERY_TIMEOUT_S = 60
GPU_RESOURCE = re.compile(r"\bgpu:(?:(?P<kind>[\w.-]+):)?(?P<count>\d+)(?![\w.:-])")


class NodeGpus(NamedTuple):
    """These are the GPUs of one kind of node, by the site's own name for them, if it has one."""

    kind: str
    per_node: int

    def __str__(self) -> str:
        return f"{self.per_node} x {self.kind or 'unnamed'}"


def partition_gpus(partitions: str | None) -> list[NodeGpus]:
    """Return the kinds of node in these partitions, or in the default. None may be known."""
    try:
        listed = subprocess.run(
            QUERY, capture_output=True, text=True, timeout=QUERY_TIMEOUT_S, check=True
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    found = set()
    for line in listed.stdout.splitlines():
        name, _, resources = line.partition("|")
        is_default = name.endswith("*")
        if name.rstrip("*") in partitions.split(",") if partitions else is_default:
            matches = GPU_RESOURCE.finditer(resources)
            found |= {NodeGpus(match["kind"] or "", int(match["count"])) for match in matches}
    return sorted(found)
