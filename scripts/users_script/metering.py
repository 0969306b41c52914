"""What the scripts that measure real trainers share: a meter, and the loop over their cases."""

import gc
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from trainers.memory import LiveTensorBytes

SPECIAL_TOKENS = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "<eos>"}
WORDS = [f"w{number}" for number in range(200)]
STEPS = 2
RANK = int(os.environ.get("RANK", 0))
QUIET_ARGUMENTS = {
    "max_steps": STEPS,
    "use_cpu": True,
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "report_to": [],
}

Case = dict[str, Any]


class Meter(LiveTensorBytes):
    """This meter can forget the first step, in which the model is sharded and the state is made."""

    def __init__(self) -> None:
        super().__init__(limit_bytes=2**32)

    def restart(self) -> None:
        gc.collect()
        self.peak_bytes = self._live_bytes

    def leave_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """Stop counting these lasting tensors, which beside a GPU would be on the host."""
        storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        self._live_bytes -= sum(tensor.untyped_storage().nbytes() for tensor in storages.values())


class RestartAfterFirstStep(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 1:
            self._meter.restart()


def count_weights(model: torch.nn.Module) -> None:
    """Show the meter weights that were mapped from a file. It counts what operators return."""
    for weight in model.parameters():
        weight.detach()


def save_model(folder: Path) -> None:
    """Save random weights for the folder's config.json, with a tokenizer of whole words."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate([*SPECIAL_TOKENS.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL_TOKENS)
    tokenizer.save_pretrained(folder)


def print_peaks(peak_bytes: Callable[[Case], int]) -> None:
    """Print the fullest rank's peak for each case in the JSON file that the command names."""
    cases = json.loads(Path(sys.argv[1]).read_text())
    if RANK == 0:  # The other ranks wait for this as the process group forms.
        for case in cases:
            save_model(Path(case["folder"]))
    if "ON_A_CPU" in os.environ:
        importlib.import_module("sharding_on_a_cpu")
    for case in cases:
        size_bytes = torch.tensor(peak_bytes(case))
        gc.collect()
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(size_bytes, torch.distributed.ReduceOp.MAX)
        if RANK == 0:
            print(f"\npeak_bytes {int(size_bytes)}", flush=True)
