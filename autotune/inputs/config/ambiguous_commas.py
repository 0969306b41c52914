"""Tell a list of numbers from one number with thousands separators. Hydra reads both as lists."""

import re
from itertools import pairwise

from autotune.inputs.config.keys import SIZE_FIGURES, is_comparable
from autotune.schema.errors import BadInput

NUMBERS_WITH_COMMAS = re.compile(r"(?P<digits>\d{1,18}(?:,\d{1,18})+)(\.\d+)? ?[A-Za-z]*")
NUMBER_WITH_SEPARATORS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
BARE_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
# The largest ratio between neighbours in a plausible list. The halves of 8,192 and 16,384, as of
# many multiples of 1,024, are in a ratio of 24.
MAX_RATIO_IN_A_LIST = 16
MIN_VOCAB = 256  # a token for each byte


def check_commas(key: str, text: str) -> None:
    """Raise BadInput if a value's commas may be thousands separators.

    16,384 and 512,1,024 are refused, and 64,128 passes. So does any value in brackets or quotes,
    which say what is meant. On a key that a plan compares, any list of numbers needs brackets.
    """
    if is_comparable(key):
        _check_has_brackets(key, text)
        return
    match = NUMBERS_WITH_COMMAS.fullmatch(text)
    if not match:
        return
    groups = match["digits"].split(",")
    if not any(_may_be_one_number(key, first, second) for first, second in pairwise(groups)):
        return
    if NUMBER_WITH_SEPARATORS.fullmatch(match["digits"]):
        raise BadInput(
            f"{key}={text} is ambiguous: it may be one number, and not the list {text}. "
            f"Write a number without commas, as {key}={text.replace(',', '')}. "
            f"Where the key takes a list, brackets say so: [{text}]."
        )
    values = [int(group) for group in groups]
    is_in_order = values in (sorted(values), sorted(values, reverse=True))
    if not is_in_order or any(_is_zero_padded(group) for group in groups):
        raise BadInput(
            f"{key}={text} is ambiguous: commas separate the values of a list, and some of these "
            "look like thousands. Write each number without commas, or put the list in brackets."
        )


def _check_has_brackets(key: str, text: str) -> None:
    items = [item.strip() for item in text.split(",")]
    is_enclosed = any(mark in text for mark in "[('\"")
    if len(items) == 1 or is_enclosed or not any(map(BARE_NUMBER.fullmatch, items)):
        return
    if key.removeprefix("cluster.") in SIZE_FIGURES:
        raise BadInput(
            f"{key}={text} is ambiguous: each size of a list needs its unit, such as "
            f"{key}=40GiB,80GiB. Write one size without commas."
        )
    in_brackets = f"To compare several values in `autotune plan`, write {key}=[{text}]."
    match = NUMBERS_WITH_COMMAS.fullmatch(text)
    if match and NUMBER_WITH_SEPARATORS.fullmatch(match["digits"]):
        raise BadInput(
            f"{key}={text} is ambiguous: it may be one number, and not the list {text}. "
            f"Write a number without commas, as {key}={text.replace(',', '')}. {in_brackets}"
        )
    raise BadInput(
        f"{key}={text} is ambiguous: a list of numbers needs brackets. {in_brackets} "
        "Write one number without commas."
    )


def _may_be_one_number(key: str, first: str, second: str) -> bool:
    """Return whether the comma between two groups of digits may be a thousands separator."""
    if len(first) > 3 or len(second) != 3 or int(first) == 0:
        return False
    if _is_zero_padded(second):
        return True
    if key == "model.vocab" and int(first) < MIN_VOCAB:  # Llama 3 has 128,256
        return True
    small, large = sorted((int(first), int(second)))
    are_powers_of_two = small.bit_count() == large.bit_count() == 1
    are_round = any(small % unit == large % unit == 0 for unit in (8, 10, 25))
    look_like_a_list = are_powers_of_two or (are_round and large <= MAX_RATIO_IN_A_LIST * small)
    return not look_like_a_list


def _is_zero_padded(group: str) -> bool:
    return len(group) == 3 and group.startswith("0")
