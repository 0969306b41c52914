"""A PyTorch loop with DDP, for CPU ranks.

The two lines marked `autotune` are all that tuning adds to it.
"""

import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autotune.trainers.meter import log_step  # autotune

# sweep.yaml states the same sizes.
LAYERS = 4
HIDDEN = 128
HEADS = 4
VOCAB = 1024
SEQ_LEN = 64


class GPT(nn.Module):
    """A small decoder made of torch's own layers."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, HIDDEN)
        self.positions = nn.Embedding(SEQ_LEN, HIDDEN)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                HIDDEN, HEADS, 4 * HIDDEN, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each next token."""
        hidden = self.tokens(tokens[:, :-1]) + self.positions(torch.arange(SEQ_LEN))
        mask = nn.Transformer.generate_square_subsequent_mask(SEQ_LEN)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits = self.head(self.norm(hidden))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    """Train on random tokens."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--micro-batch", type=int, default=1)
    parser.add_argument("--accumulation-steps", type=int, default=8)
    parser.add_argument("--fused-adamw", action="store_true")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(GPT())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=args.fused_adamw)
    for _ in range(args.steps):
        for micro_step in range(1, args.accumulation_steps + 1):
            # Only the last micro-batch reduces the gradients.
            with nullcontext() if micro_step == args.accumulation_steps else model.no_sync():
                loss = model(torch.randint(VOCAB, (args.micro_batch, SEQ_LEN + 1)))
                (loss / args.accumulation_steps).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log_step(loss)  # autotune
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
