from dataclasses import replace
from itertools import chain

import pytest

from autotune.rules.stages import chunk_layers
from support.problems import LLAMA
from support.requests import problem_of


@pytest.mark.parametrize("vocab", [10, 3000, 100_000])
@pytest.mark.parametrize("layers", [1, 2, 7, 12])
def test_every_layer_is_in_one_chunk_and_only_the_ends_may_have_none(layers, vocab):
    for count in range(1, layers + 3):
        chunks = chunk_layers(replace(LLAMA, layers=layers, vocab=vocab), 16, count)
        assert len(chunks) == count
        assert list(chain(*chunks)) == list(range(layers))
        assert all(chunks[1:-1])


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        ("llama3-70b", 4, [20, 20, 20, 20]),  # the head is worth a layer: moving one would only move the excess
        ("llama3-8b", 4, [8, 9, 9, 6]),
        ("llama3.2-1b", 2, [10, 6]),
        ("llama3-405b", 16, [8] * 15 + [6]),
    ],
)
def test_the_last_chunk_makes_room_for_the_head(name, count, expected):
    chunks = chunk_layers(problem_of(f"model={name} cluster=h100").model, 8192, count)
    assert [len(chunk) for chunk in chunks] == expected
