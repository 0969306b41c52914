"""Trials of `framework=transformers` train transformers' own model under its own Trainer."""

import os

# The libraries read these as they are imported. Without them, TRL reports each training to the Hub,
# and some models download kernels from it.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1")
