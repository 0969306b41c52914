"""The constants of the built-in trainer's optimizers and memory strategies.

The prior and the exports read them too.
"""

ADAM_BETAS = 0.9, 0.95
GALORE_RANK_SHARE = 0.25  # of a matrix's shorter side
GALORE_STEPS_PER_BASIS = 200
FEWEST_LOSS_CHUNKS = 8
MOST_TOKENS_OF_A_LOSS_CHUNK = 1024


def recomputed_layers(share: float, layers: int) -> int:
    """Return how many of the first layers of a chunk are recomputed. It is at least one."""
    return min(layers, max(1, int(share * layers + 0.5)))


def galore_rank(rows: int, columns: int) -> int:
    """Return the rank that GaLore projects a matrix's gradient to."""
    return max(1, int(GALORE_RANK_SHARE * min(rows, columns)))
