"""The `autotune` command on fake_ray.py's ranks, for a test that needs the sweep in a process of its own."""

import sys
from contextlib import closing

import pytest

from autotune.cli.main import main
from support.fake_ray import FakeRay

if __name__ == "__main__":
    with closing(FakeRay()) as cluster, pytest.MonkeyPatch.context() as patches:
        cluster.install(patches)
        sys.exit(main())
