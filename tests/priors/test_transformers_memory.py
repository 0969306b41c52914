"""Hold the peak of transformers' own models to real CPU steps of the Trainer."""

import pytest
from benchmark_models import small_cases
from trainer_memory import measured_peak_bytes

from autotune.priors.predict import predict

HEAVY = ("gpt2", "gemma2", "mixtral", "lfm2", "t5")


@pytest.mark.parametrize(
    "model_type", ["llama", *(pytest.param(name, marks=pytest.mark.heavy) for name in HEAVY)]
)
def test_the_predicted_peak_is_near_the_measured(tmp_path, model_type):
    cases = list(small_cases(tmp_path, model_type, ["job.global_batch=2"]))
    # These four have every precision, and each mix of checkpointing and LoRA.
    for problem, recipe in (cases[2], cases[5], cases[6], cases[9]):
        predicted_bytes = predict(problem, [recipe])[recipe].peak_bytes
        assert predicted_bytes == pytest.approx(measured_peak_bytes(problem, recipe), rel=0.07)
