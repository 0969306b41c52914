"""Read what a training has printed: its steps, its memory and how it ended."""
