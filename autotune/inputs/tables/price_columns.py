"""Tell what each column of a table of prices holds, from the words in its header."""

from typing import Literal

from autotune.inputs.tables.price_cells import ROW_WORDS, units_in, words_in

Role = Literal[
    "instance", "device", "name", "count", "vram", "form", "price", "unit", "currency", "label"
]
# Any of these may name the hardware. An instance says the most about it.
NAMING_ROLES: tuple[Role, ...] = ("instance", "device", "name")

DEVICE = {"gpu", "device", "accelerator", "card", "chip", "hardware"}
DEVICES = {"gpus", "devices", "accelerators", "cards", "ngpus"}
INSTANCE = {"instance", "machine", "vm", "server", "node", "cluster", "sku", "preset"}
NAME = {"name", "type", "model", "size", "offer", "product", "plan", "config", "configuration"}
COUNT = {"count", "cnt", "quantity", "qty", "amount", "number", "num", "n", "no", "anzahl"}
PRICE = {"price", "prices", "pricing", "cost", "rate", "hourly", "demand", "ondemand", "spot"}
PRICE |= {"monthly", "preis", "prix", "precio"}
UNIT = {"unit", "units", "per", "billing", "billed", "period", "basis"}
LABEL = {"provider", "vendor", "cloud", "region", "zone", "location", "label", "tier"}
MEMORY = {"memory", "mem", "ram"}
# A provider's page also prices these, and gives their rates by the second.
OTHER_GOODS = {"storage", "egress", "disk", "network", "bandwidth", "cpu", "vcpu", "gb"}
# A spreadsheet also has these beside the rent.
OTHER_FIGURES = {"token", "tokens", "tflop", "tflops", "perf", "performance", "setup", "msrp"}
OTHER_FIGURES |= {"purchase", "discount", "savings", "failure", "interruption", "k"}
INTERRUPTIBLE = {"spot", "preemptible", "interruptible"}
COMMITTED = {"reserved", "reservation", "commit", "committed", "commitment", "contract"}


def role_of(header: str) -> Role | None:
    """Return what the column holds, or None if a plan has no use for it."""
    words = set(words_in(header)) - {"of", "the"}
    if _is_price(header, words):
        return "price"
    if words and words <= UNIT:
        return "unit"
    if words == {"no"}:  # It numbers the rows.
        return None
    if "vram" in header.lower() or (words & MEMORY and words & (DEVICE | {"video"})):
        return "vram"
    if words == {"currency"}:
        return "currency"
    counts = words & (COUNT | DEVICES) or ("#" in header and words & DEVICE)
    if counts and words <= COUNT | DEVICES | DEVICE | ROW_WORDS | {"per"}:
        return "count"
    if words & DEVICE and words <= DEVICE | NAME | INSTANCE | {"or"}:
        return "device"
    if words & INSTANCE and words <= INSTANCE | NAME:
        return "instance"
    if words & LABEL:
        return "label"
    if words and words <= NAME:
        return "name"
    return None


def preference(header: str) -> tuple[bool, ...]:
    """Return a key that sorts price columns with the hourly, on-demand one first."""
    units = units_in(header)
    return (
        bool((INTERRUPTIBLE | COMMITTED).intersection(words_in(header))),
        units.hours not in (None, 1),
        units.hours is None and "demand" not in header.lower(),
        units.priced_by is None,
    )


def _is_price(header: str, words: set[str]) -> bool:
    if words & (OTHER_GOODS | OTHER_FIGURES):
        return False
    units = units_in(header)
    is_by_the_hour = units.hours == 1 and ("per" in words or "/" in header)
    return bool(words & PRICE or units.currency or is_by_the_hour)
