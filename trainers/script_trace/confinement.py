"""Keep the user's script from writing outside the scratch folder, and from reaching any host."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

from ..attach.isolation import isolate_trackers
from ..attach.mirror import Mirror
from ..attach.output_guard import OutputGuard

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"}
SYSTEM_FOLDERS = ("/dev/", "/proc/")
LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
CONTACTS = ("socket.connect", "socket.sendto", "socket.sendmsg")


class _MirrorOfEverything(Mirror):
    """A trace has no data to prepare and no cache to fill, so every path counts as the user's."""

    def is_the_users(self, path: Any) -> bool:
        return self.is_outside_scratch(path) and not os.fspath(path).startswith(SYSTEM_FOLDERS)


def confine(scratch: Path) -> None:
    """Confine this process and its forks. It must not have imported torch yet."""
    os.environ.update(OFFLINE, TMPDIR=str(scratch), TORCHINDUCTOR_CACHE_DIR=str(scratch))
    OutputGuard(_MirrorOfEverything(str(scratch), [], started_s=0)).install()
    isolate_trackers(scratch)
    sys.addaudithook(_refuse_network)


def _refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    if event in LOOK_UPS:
        raise OSError(f"A trace contacts no host, and the script asked for {arguments[0]}")
    if event in CONTACTS and arguments[0].family != socket.AF_UNIX:
        raise OSError(f"A trace contacts no host, and the script asked for {arguments[1]}")
