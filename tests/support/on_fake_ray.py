"""Run the `autotune` command on the fake Ray, for a test that needs a sweep in its own process."""

import sys
from contextlib import closing

import pytest

from autotune.cli.main import main
from support.fake_ray import FakeRay

if __name__ == "__main__":
    with closing(FakeRay()) as cluster, pytest.MonkeyPatch.context() as patches:
        cluster.install(patches)
        sys.exit(main())
