"""A plain PyTorch loop on images, with two optimizers, a slow loader and checkpoints."""

import argparse
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int)
parser.add_argument("--accum", type=int, default=1)
parser.add_argument("--prefetch", action="store_true")
parser.add_argument("--save-dir", type=Path, default="out")
options = parser.parse_args()

model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(8 * 6 * 6, 10)
)
if (options.save_dir / "model.pt").exists():
    model.load_state_dict(torch.load(options.save_dir / "model.pt"))
optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in (model[0], model[2])]
options.save_dir.mkdir(exist_ok=True)
for _ in range(1000):
    for _ in range(options.accum):
        time.sleep(0.01 if options.prefetch else 0.04)
        model(torch.randn(options.batch, 3, 8, 8)).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    torch.save(model.state_dict(), options.save_dir / "model.pt")
    torch.save(model.state_dict(), "latest.pt")
