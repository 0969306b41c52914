"""These are the parts of check_gpu.py.

None may import Ray, Hydra or pydantic, and only worker.py and reference.py may import torch.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
