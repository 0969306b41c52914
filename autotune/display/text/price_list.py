"""Say how the table of `plan.prices` was read, so that a misreading can be seen."""

from collections.abc import Iterator, Sequence

from autotune.display.text.lines import Line, under_heading
from autotune.schema.offers import Offer, PriceList
from autotune.schema.units import rounded

MOST_SPELT_OUT = 4


def money(amount: float, currency: str | None = None) -> str:
    """Return an amount such as "$12.50" or "1,230 EUR"."""
    figure = f"{amount:.2f}" if 0.1 <= amount < 100 else rounded(amount)
    if currency is None:
        return figure
    return f"{figure} {currency}" if currency.isalpha() else f"{currency}{figure}"


def reading_lines(prices: PriceList) -> Iterator[Line]:
    """Yield the rows that are left out, and what was taken for granted in the others."""
    yield from under_heading("Left out", map(str, prices.left_out))
    readings = [*_pricing_texts(prices), *_name_texts(prices.offers), *prices.remarks]
    yield from under_heading("Read as", readings)


def _pricing_texts(prices: PriceList) -> Iterator[str]:
    several = [offer for offer in prices.offers if offer.devices > 1]
    if single := [offer for offer in prices.offers if offer.devices == 1]:
        yield f"The price of one device: {_lines(single)}" if several else "A price is one device's"
    if by_device := [offer for offer in several if offer.priced_by == "device"]:
        yield f"A price for each of the row's devices, as the table says: {_lines(by_device)}"
    by_row = [offer for offer in several if offer.priced_by == "row"]
    if not by_row:
        return
    shares = []
    for offer in by_row[:MOST_SPELT_OUT]:
        share = money(offer.price_per_device_hour, prices.currency)
        shares.append(f"line {offer.line} ({offer.devices} at {share})")
    if by_row[MOST_SPELT_OUT:]:
        shares.append(_lines(by_row[MOST_SPELT_OUT:]))
    text = f"One price for all the row's devices: {', '.join(shares)}"
    if any(offer.is_pricing_assumed for offer in by_row):
        text += ". If it is for each, call the column price_per_device_hour"
    yield text


def _name_texts(offers: Sequence[Offer]) -> Iterator[str]:
    readings = dict.fromkeys(
        f"{offer.cluster} (not {' or '.join(offer.other_readings)})"
        for offer in offers
        if offer.other_readings
    )
    if readings:
        yield f"The names mean {', '.join(readings)}"


def _lines(offers: Sequence[Offer]) -> str:
    numbers = ", ".join(str(offer.line) for offer in offers)
    return f"line {numbers}" if len(offers) == 1 else f"lines {numbers}"
