from dataclasses import replace
from itertools import chain, combinations_with_replacement, pairwise

import pytest

from autotune.workload.partition import partition
from support.problems import LLAMA
from support.requests import problem_of


@pytest.mark.parametrize("vocab", [10, 3000, 100_000])
@pytest.mark.parametrize("layers", [1, 2, 7, 12])
def test_every_layer_is_in_one_chunk_and_only_the_ends_may_have_none(layers, vocab):
    for count in range(1, layers + 3):
        chunks = partition(replace(LLAMA, layers=layers, vocab=vocab).stack, count, "flops", 16)
        assert len(chunks) == count
        assert list(chain(*chunks)) == list(range(layers))
        assert all(chunks[1:-1])


@pytest.mark.parametrize("name", ["llama3-8b", "llama3.2-1b", "smollm2-135m", "gpt2"])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_no_other_split_has_a_quicker_slowest_chunk(name, count):
    model = problem_of(f"model={name} cluster=h100").model
    layer_flops = model.flops_per_token(1024) - replace(
        model, layers=model.layers - 1
    ).flops_per_token(1024)

    def slowest(sizes):
        return max(
            max(sizes) * layer_flops, sizes[-1] * layer_flops + 6 * model.vocab * model.hidden
        )

    cuts = combinations_with_replacement(range(model.layers + 1), count - 1)
    best = min(
        slowest([end - start for start, end in pairwise([0, *cut, model.layers])]) for cut in cuts
    )
    assert slowest([len(chunk) for chunk in partition(model.stack, count, "flops", 1024)]) == best


@pytest.mark.parametrize(
    ("split", "layers", "sizes"),
    [
        ("layers", 32, [8, 8, 8, 8]),
        ("layers", 30, [7, 8, 8, 7]),
        ("blocks", 32, [8, 9, 8, 7]),
        ("weights", 32, [9, 9, 8, 6]),
        ("flops", 32, [8, 9, 9, 6]),
    ],
)
def test_each_split_deals_out_llama_in_its_own_way(split, layers, sizes):
    stack = problem_of(f"model=llama3-8b model.layers={layers} cluster=h100").model.stack
    assert [len(chunk) for chunk in partition(stack, 4, split, 4096)] == sizes
