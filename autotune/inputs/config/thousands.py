"""Tell a list of numbers from one number with thousands separators, which Hydra reads as a list too."""

import re
from itertools import pairwise

from autotune.schema.errors import BadInput

SEPARATED_NUMBER = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
WIDEST_STEP = (
    16  # between neighbours in a list. In 8,192 or 16,384, as in many multiples of 1,024, it is 24
)
LEAST_VOCAB = 256  # a token for each byte


def check_not_one_number(key: str, text: str) -> None:
    """Refuse 16,384 and 512,1,024, and let 64,128 pass. Brackets or quotes say which is meant, so they pass too."""
    numbers = re.fullmatch(r"(\d{1,18}(?:,\d{1,18})+)(\.\d+)? ?[A-Za-z]*", text)
    if not numbers:
        return
    groups = numbers[1].split(",")
    if not any(_may_be_one_number(key, first, second) for first, second in pairwise(groups)):
        return
    if SEPARATED_NUMBER.fullmatch(numbers[1]):
        raise BadInput(
            f"{key}={text} is ambiguous: it may be one number, and not the list {text}. Write a number without commas, "
            f"as {key}={text.replace(',', '')}. Where the key takes a list, brackets say so: [{text}]."
        )
    values = [int(group) for group in groups]
    is_in_order = values in (sorted(values), sorted(values, reverse=True))
    if not is_in_order or any(_is_padded(group) for group in groups):
        raise BadInput(
            f"{key}={text} is ambiguous: commas separate the values of a list, and some of these look like thousands. "
            "Write each number without commas, or put the list in brackets."
        )


def _may_be_one_number(key: str, first: str, second: str) -> bool:
    if len(first) > 3 or len(second) != 3 or int(first) == 0:
        return False
    if _is_padded(second) or (
        key == "model.vocab" and int(first) < LEAST_VOCAB
    ):  # Llama 3 has 128,256
        return True
    small, large = sorted((int(first), int(second)))
    are_powers_of_two = small.bit_count() == large.bit_count() == 1
    are_round = any(small % unit == large % unit == 0 for unit in (8, 10, 25))
    return not (are_powers_of_two or (are_round and large <= WIDEST_STEP * small))


def _is_padded(group: str) -> bool:
    return len(group) == 3 and group.startswith("0")
