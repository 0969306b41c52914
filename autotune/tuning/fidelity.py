"""TEMPORARY: delete this module once scripts/benchmark_proxies.py uses `ProxyPool`."""

from types import SimpleNamespace

FidelityPlan = SimpleNamespace  # TEMPORARY
