"""Quantise a model's matrices for QLoRA, as `from_pretrained` does while it loads them."""

from typing import Any

import torch
from peft import prepare_model_for_kbit_training
from transformers import BitsAndBytesConfig
from transformers.integrations.bitsandbytes import replace_with_bnb_linear
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from autotune.frameworks.transformers.configs import nf4_config
from autotune.schema.run import Run


def quantise(model: Any, run: Run, device: torch.device) -> None:
    """Move the model to the device with 4-bit matrices, if the job's adapter is QLoRA."""
    if run.problem.job.adapter != "qlora":
        return
    config = BitsAndBytesConfig(**nf4_config(run.problem, run.recipe))
    originals = dict(model.named_modules())
    replace_with_bnb_linear(model, get_keys_to_not_convert(model), config)
    for path, layer in model.named_modules():
        original = originals[path]
        if layer is not original:
            matrix = original.weight.data
            matrix = matrix.T if isinstance(original, Conv1D) else matrix
            layer.weight = type(layer.weight)(matrix, requires_grad=False, **vars(layer.weight))
            layer.bias = original.bias
    model.to(device)  # bitsandbytes quantises each matrix as it arrives
    model.is_loaded_in_4bit = True
    model.quantization_method = config.quant_method
    if run.problem.kbit_upcast:
        prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)  # type: ignore[no-untyped-call]
