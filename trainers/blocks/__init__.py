"""These are the blocks that a layer is made of. None of them knows of parallelism.

A tensor's name ends in its shape:

    B  batch          H  heads             E  experts
    S  sequence       K  head size         k  experts per token
    D  hidden size    F  an MLP's width    N  routed copies of tokens (T x k)
    V  vocabulary     T  tokens (B x S)
"""
