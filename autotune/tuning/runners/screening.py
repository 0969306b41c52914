"""TEMPORARY: delete this module once scripts/benchmark_proxies.py uses `ProxyPool`."""

from types import SimpleNamespace
from typing import Any

from autotune.tuning.runners.protocol import Submission
from autotune.tuning.runners.proxies.pool import ProxyPool


def Screening(request: Any, plan: Any, pool: Any, observer: Any) -> Any:  # TEMPORARY
    proxies = ProxyPool(
        request, pool, fidelity="slice", max_trials=plan.wave, checks_device=False, note=print
    )
    return SimpleNamespace(
        submit=lambda number, run, prediction, timeout_s: proxies.submit(
            Submission(number=number, run=run, prediction=prediction, timeout_s=timeout_s)
        ),
        next_outcome=lambda: next(proxies.updates()),
    )
