"""With this folder on PYTHONPATH, each forward pass of a language model pauses at its embedding."""

import time

from torch import nn

PAUSE_S = 0.1


def pause_at_an_embedding(module, inputs):
    if isinstance(module, nn.Embedding):
        time.sleep(PAUSE_S)


nn.modules.module.register_module_forward_pre_hook(pause_at_an_embedding)
