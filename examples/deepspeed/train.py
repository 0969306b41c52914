"""A DeepSpeed script for CPU ranks.

Tuning adds nothing to it: it reads its config, and DeepSpeed logs the steps.
"""

import argparse

import deepspeed
import torch
from torch import nn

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
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    # On a CPU this operator would start a C++ build.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    model = GPT()
    engine, *_ = deepspeed.initialize(args, model, model_parameters=model.parameters())
    torch.manual_seed(engine.global_rank)
    while engine.global_steps < args.steps:
        tokens = torch.randint(VOCAB, (engine.train_micro_batch_size_per_gpu(), SEQ_LEN + 1))
        engine.backward(engine(tokens))
        engine.step()


if __name__ == "__main__":
    main()
