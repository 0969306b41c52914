"""Turn the rows of `plan.prices` into offers, and settle what each price pays for."""

import math
from collections.abc import Sequence
from pathlib import Path

from autotune.inputs.config.offer_hardware import HardwareFinder
from autotune.inputs.config.presets import Presets
from autotune.inputs.files import user_path
from autotune.inputs.tables.price_table import PriceRow, read_price_rows
from autotune.schema.errors import BadInput
from autotune.schema.offers import LeftOut, Offer, PriceList

LONGEST_NAME = 60
# No device costs this much an hour, in dollars or in a currency of about their worth.
MOST_FOR_AN_HOUR = 100
LIKE_THE_DOLLAR = (None, "$", "USD", "EUR", "GBP", "CHF", "CAD", "AUD", "SGD", "NZD")
# Honest prices of a FLOP differ by up to about this factor, between devices and providers.
PRICE_SPREAD = 4


def read_price_list(path: str, presets: Presets, config_dir: Path | None) -> PriceList:
    """Return the offers in a table. Raise BadInput if it has none, or could be misread."""
    rows, remarks = read_price_rows(user_path(path))
    finder = HardwareFinder(presets, config_dir, user_path(path).parent)
    offers, left_out, priced_rows = [], [], []
    for row in rows:
        try:
            offers.append(_offer(row, finder))
            priced_rows.append(row)
        except BadInput as error:
            written = ", ".join([*row.names, *row.labels])
            left_out.append(LeftOut(line=row.line, written=written, reason=str(error)))
    if not offers:
        raise no_offer_error(path, left_out)
    currency = _one_currency(path, priced_rows)
    if currency in LIKE_THE_DOLLAR:
        _check_prices_are_hourly(path, offers, priced_rows)
    _check_prices_are_of_rows(path, offers, finder)
    return PriceList(
        path=path,
        offers=tuple(offers),
        left_out=tuple(left_out),
        currency=currency,
        remarks=tuple(remarks),
    )


def no_offer_error(path: str, left_out: Sequence[LeftOut]) -> BadInput:
    """Return the error for a table whose every row is left out."""
    reasons = "".join(f"\n  {row}" for row in left_out)
    return BadInput(f"plan.prices={path} has no offer that can be planned:{reasons}")


def _offer(row: PriceRow, finder: HardwareFinder) -> Offer:
    if not row.price_text:
        raise BadInput("It has no price.")
    if row.price_per_hour is None:
        raise BadInput(f"Its price, {row.price_text}, is not one amount above 0, such as 2.50.")
    hardware = finder.of_row(row)
    other_names = [name for name in row.names if name != hardware.written]
    if hardware.machine:  # Beside an instance, a column of devices says nothing new.
        other_names = [hardware.machine, *filter(finder.names_no_hardware, other_names)]
    name = ", ".join(dict.fromkeys([*other_names, *row.labels]))
    return Offer(
        line=row.line,
        written=hardware.written,
        cluster=hardware.cluster,
        name=name[:LONGEST_NAME] or None,
        devices=hardware.devices,
        is_machine=hardware.machine is not None,
        price_per_hour=row.price_per_hour,
        priced_by=row.priced_by or "row",
        is_pricing_stated=row.priced_by is not None,
        other_readings=hardware.other_readings,
    )


def _one_currency(path: str, rows: Sequence[PriceRow]) -> str | None:
    """Return the currency that the table shows. Raise BadInput if it shows several."""
    line_by_currency: dict[str, int] = {}
    for row in rows:
        for currency in sorted(row.currencies):
            line_by_currency.setdefault(currency, row.line)
    if "USD" in line_by_currency:
        line_by_currency.pop("$", None)
    if len(line_by_currency) > 1:
        found = ", ".join(f"{name} on line {line}" for name, line in line_by_currency.items())
        raise BadInput(
            f"plan.prices={path} mixes currencies: {found}. Convert the prices to one of them."
        )
    return next(iter(line_by_currency), None)


def _check_prices_are_hourly(path: str, offers: Sequence[Offer], rows: Sequence[PriceRow]) -> None:
    """Raise BadInput if a price that is taken for an hour's looks like that of a longer time."""
    for offer, row in zip(offers, rows, strict=True):
        if not row.is_period_stated and offer.price_per_device_hour > MOST_FOR_AN_HOUR:
            raise BadInput(
                f"{path}, line {offer.line}: {row.price_text} is high for an hour of "
                f"{offer.written}, and the table does not say how long it pays for. Call the "
                "column price_per_hour, price_per_day or price_per_month."
            )


def _check_prices_are_of_rows(path: str, offers: Sequence[Offer], finder: HardwareFinder) -> None:
    """Raise BadInput if a price that is taken for a whole row looks like that of one device."""
    doubtful = [offer for offer in offers if offer.is_pricing_assumed]
    if not doubtful:
        return
    cost_by_offer = {offer: _price_per_tflops(offer, finder) for offer in offers}
    for many in doubtful:
        fewer = [offer for offer in offers if offer.devices < many.devices]
        alike = [offer for offer in fewer if offer.cluster == many.cluster]
        if not fewer:
            continue
        few = min(alike or fewer, key=cost_by_offer.__getitem__)
        # For 8 devices against 1, this is the middle between the same price and 8 times it.
        factor = math.sqrt(many.devices / few.devices)
        if not alike:
            factor = max(factor, PRICE_SPREAD)
        if factor * cost_by_offer[many] < cost_by_offer[few]:
            raise BadInput(
                f"{path}, line {many.line}: {many.price_per_hour:g} may be the price of all "
                f"{many.devices} devices or of each, since line {few.line} asks "
                f"{few.price_per_hour:g} for {few.devices} x {few.cluster}. Call the column "
                "price_per_device_hour or price_per_instance_hour, or write the price with /GPU "
                "or /instance after it."
            )


def _price_per_tflops(offer: Offer, finder: HardwareFinder) -> float:
    cluster = finder.cluster(offer.cluster)
    return offer.price_per_device_hour / (cluster.bf16_tflops or cluster.fp32_tflops or 1)
