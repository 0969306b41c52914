"""What a layer is made of. None of it knows of parallelism.

Suffixes give shapes: B batch, S sequence, D hidden, H heads, K head size, V vocabulary, F an MLP's width, E experts,
T tokens (B x S), and N the copies of them that are routed.
"""
