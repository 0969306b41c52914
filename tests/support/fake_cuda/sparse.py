"""This is the full trainer, with a shape for the sparse operator that torch has none for."""

import torch

from autotune.trainers.full import train

__all__ = ["train"]


@torch.library.register_fake("aten::_cslt_compress")
def _compressed(dense):
    # Half of the values are kept, and their places take a sixteenth as much room as the matrix.
    return dense.new_empty(dense.shape[0], dense.shape[1] * 9 // 16)
