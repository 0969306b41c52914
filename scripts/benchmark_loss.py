"""Compare the prior's memory for each loss kernel with the library's own code, on a CPU.

Each case runs a head and its loss, forward and backward, and counts the live tensors beyond the
head's input and matrix. Most run on fake tensors, at the sizes of Llama 3 8B. A library that cannot
be imported is skipped. It exits with 1 if the prior is off by more than 5%.

example:
  PYTHONPATH=tests:.venv/targets python scripts/benchmark_loss.py

Liger's case needs liger-kernel and triton. Its own loop runs at a small size,
but without its Triton kernel, which works in place and so allocates nothing.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from benchmark_common import new_parser, print_header, print_row
from torch import Tensor, nn

from autotune.inputs.config.request import load_request
from autotune.priors.columns import Recipes, as_float
from autotune.priors.layouts import Layouts
from autotune.schema.recipe import SIMPLEST
from autotune.schema.units import MIB
from autotune.trainers.group import fake_process_group
from autotune.trainers.internals.dispatch import fake_tensors
from autotune.trainers.memory import LiveTensorBytes
from support.parsers import without_a_gpu

TOLERANCE = 0.05
JOB = "model=llama3-8b cluster=h100 cluster.devices=8 job.seq_len=8192"
SMALL = "model.hidden=256 model.heads=4 model.kv_heads=4 model.vocab=8192 job.seq_len=512"
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}

HeadAndLoss = Callable[[nn.Linear, Tensor, Tensor], Tensor]
"""It takes the head, its input and the targets, and returns the loss."""


def transformers_loss() -> HeadAndLoss:
    """Return the loss of transformers' causal models."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    return lambda head, x, targets: ForCausalLMLoss(head(x), targets, head.out_features)


def torch_loss() -> HeadAndLoss:
    """Return torch's loss on logits that are not cast."""
    return lambda head, x, targets: nn.functional.cross_entropy(head(x)[0], targets[0])


def megatron_loss(*, fused: bool) -> HeadAndLoss:
    """Return Megatron's loss, with or without --cross-entropy-loss-fusion."""
    without_a_gpu()
    from megatron.core.ops.loss.cross_entropy import vocab_parallel_cross_entropy
    from megatron.core.ops.loss.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    loss = fused_vocab_parallel_cross_entropy if fused else vocab_parallel_cross_entropy
    return lambda head, x, targets: loss(head(x), targets, tp_group=dist.group.WORLD).sum()


def torchtitan_loss() -> HeadAndLoss:
    """Return torchtitan's loss on one rank."""
    from torchtitan.components.loss import cross_entropy_loss

    return lambda head, x, targets: cross_entropy_loss(head(x), targets)


def torchtitan_parallel_loss() -> HeadAndLoss:
    """Return torchtitan's loss on a vocabulary that tp has split."""
    from torchtitan.components.loss import _LossParallelCrossEntropy

    def loss(head: nn.Linear, x: Tensor, targets: Tensor) -> Tensor:
        vocab = head.out_features * dist.get_world_size()
        logits = head(x)[0].float()
        return _LossParallelCrossEntropy.apply(logits, targets[0], dist.group.WORLD, vocab)

    return loss


def torchtitan_chunked_loss() -> HeadAndLoss:
    """Return torchtitan's chunked loss."""
    from torchtitan.components.loss import ChunkedLossWrapper

    def loss(head: nn.Linear, x: Tensor, targets: Tensor) -> Tensor:
        wrapper = ChunkedLossWrapper(ChunkedLossWrapper.Config())
        wrapper.set_lm_head(head)
        return wrapper(x, targets)[0]

    return loss


def trl_loss() -> HeadAndLoss:
    """Return TRL's fused head, which takes its eager path on a CPU."""
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    def loss(head: nn.Linear, x: Tensor, targets: Tensor) -> Tensor:
        settings = (1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy", "is_top1"))
        return -ChunkedLogProbFunction.apply(x[0], head.weight, None, targets[0], *settings)[
            0
        ].sum()

    return loss


def liger_loss() -> HeadAndLoss:
    """Return Liger's fused linear cross-entropy."""
    from liger_kernel.ops import fused_linear_cross_entropy as liger

    liger.liger_cross_entropy_kernel = defaultdict(lambda: lambda **_: None)  # by grid
    function = liger.LigerFusedLinearCrossEntropyFunction
    return lambda head, x, targets: function.apply(x[0], head.weight, targets[0])[0]


def built_in_loss() -> HeadAndLoss:
    """Return the built-in trainer's fused loss."""
    from autotune.trainers.loss import _mean_loss

    return lambda head, x, targets: _mean_loss(head, x, targets_BS=targets)


@dataclass(frozen=True)
class Case:
    """A case is a library's loss, and the settings by which the prior knows it."""

    load: Callable[[], HeadAndLoss]
    settings: str
    recipe: dict[str, object]
    is_fake: bool = True


FUSED = {"fused_loss": True}
ON_A_CPU = "framework=trl cluster=cpu cluster.devices=1"
CASES = {
    "transformers": Case(transformers_loss, "framework=transformers", {}),
    "torch, BF16": Case(torch_loss, "framework=transformers", {"loss_kernel": "bf16"}),
    "Megatron": Case(partial(megatron_loss, fused=False), "framework=megatron", {"tp": 2}),
    "Megatron, fused": Case(partial(megatron_loss, fused=True), "framework=megatron", FUSED),
    "torchtitan": Case(torchtitan_loss, "framework=torchtitan", {}),
    "torchtitan, tp": Case(torchtitan_parallel_loss, "framework=torchtitan", {"tp": 2}),
    "torchtitan, chunked": Case(torchtitan_chunked_loss, "framework=torchtitan", FUSED),
    "TRL": Case(trl_loss, ON_A_CPU, FUSED),
    "TRL, frozen head": Case(trl_loss, f"{ON_A_CPU} job.adapter=lora", FUSED),
    # On a CPU, Liger takes another path for the gradient of a trained head than on a GPU.
    "Liger, frozen head": Case(
        liger_loss, f"framework=transformers job.adapter=lora {SMALL}", FUSED, is_fake=False
    ),
    "Built-in, fused": Case(built_in_loss, "framework=native", FUSED),
}


def layouts_of(case: Case) -> Layouts:
    """Return the case as the prior sees it, in pure BF16."""
    words = dict(word.split("=") for word in f"{JOB} {case.settings}".split())
    problem = load_request([f"{key}={value}" for key, value in words.items()]).problem
    recipe = replace(
        SIMPLEST, precision="bf16", master_weights=False, grad_dtype="bf16", **case.recipe
    )
    return Layouts(problem, Recipes.of([recipe]))


def predicted_bytes(layouts: Layouts) -> float:
    """Return the fuller of the loss and the head's backward."""
    loss, logits = layouts.loss, layouts.loss.tokens * layouts.vocab
    matrix_bytes = layouts.vocab * layouts.problem.model.hidden * layouts.compute_bytes
    in_backward = logits * loss.gradient_bytes_per_logit + (0 if layouts.frozen else matrix_bytes)
    return max(as_float(logits * loss.bytes_per_logit), as_float(in_backward))


def measured_bytes(case: Case, layouts: Layouts) -> int:
    """Return the peak of the tensors that the head and the loss make."""
    head_and_loss = case.load()
    tokens, vocab, hidden = int(layouts.tokens), int(layouts.vocab), layouts.problem.model.hidden
    tensors = fake_tensors() if case.is_fake else nullcontext()
    with fake_process_group(0, int(layouts.tp)), tensors:
        head = nn.Linear(hidden, vocab, bias=False, dtype=torch.bfloat16)
        head.requires_grad_(not layouts.frozen)
        x = torch.randn(1, tokens, hidden, dtype=torch.bfloat16, requires_grad=True)
        targets = torch.randint(vocab, (1, tokens))
        meter = LiveTensorBytes(sys.maxsize)
        with meter.watching():
            # A view makes the meter count what was there before, so that it can be left out.
            head.weight.detach(), x.detach(), targets.detach()
            before_bytes = meter.peak_bytes
            head_and_loss(head, x, targets).backward()
    return meter.peak_bytes - before_bytes


def main() -> int:
    """Print one row for each case, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of {list(CASES)}")
    names = parser.parse_args().cases or CASES
    os.environ.update(ENVIRONMENT)
    print_header("Loss", "Measured MiB", "Prior MiB", "Error")
    worst = 0.0
    for name in names:
        layouts = layouts_of(CASES[name])
        try:
            measured = measured_bytes(CASES[name], layouts)
        except ModuleNotFoundError as error:
            print(f"Skipped {name}: {error}", file=sys.stderr)
            continue
        predicted = predicted_bytes(layouts)
        worst = max(worst, abs(predicted / measured - 1))
        error_text = f"{predicted / measured - 1:+.1%}"
        print_row(name, f"{measured / MIB:,.1f}", f"{predicted / MIB:,.1f}", error_text)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
