"""A plain PyTorch loop with DDP, on CPU ranks. The two lines marked `autotune` are all that tuning adds to it."""

import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autotune.trainers.meter import log_step  # autotune

LAYERS, HIDDEN, HEADS, VOCAB, SEQ_LEN = 4, 128, 4, 1024, 64  # as in sweep.yaml


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, HIDDEN), nn.Embedding(SEQ_LEN, HIDDEN)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                HIDDEN, HEADS, 4 * HIDDEN, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        hidden = self.tokens(tokens[:, :-1]) + self.positions(torch.arange(SEQ_LEN))
        mask = nn.Transformer.generate_square_subsequent_mask(SEQ_LEN)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(
            self.head(self.norm(hidden)).flatten(0, 1), tokens[:, 1:].flatten()
        )


def main() -> None:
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
        for left in reversed(range(args.accumulation_steps)):
            with model.no_sync() if left else nullcontext():
                loss = model(torch.randint(VOCAB, (args.micro_batch, SEQ_LEN + 1)))
                (loss / args.accumulation_steps).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        log_step(loss)  # autotune
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
