"""An offer is a row of `plan.prices`: a device or a machine, with its hourly price."""

from dataclasses import dataclass
from typing import Literal

PricedBy = Literal["device", "row"]
"""What a price pays for: one device, or all the devices that its row names."""


@dataclass(frozen=True, kw_only=True)
class Offer:
    """This is a row that was understood."""

    line: int
    written: str
    """The device or the instance, as the row names it."""
    cluster: str
    """The same as a value of `cluster=`: a preset, or the path of a file."""
    name: str | None
    """What tells it from the other offers of its device, such as its provider and region."""
    devices: int
    """The devices that are rented together. A plan takes a multiple of them."""
    is_machine: bool
    """Whether it is an instance or a cluster file, which describes its own nodes."""
    price_per_hour: float
    priced_by: PricedBy
    is_pricing_stated: bool
    """Whether the table says what the price pays for. Otherwise it is taken to be the row's."""
    other_readings: tuple[str, ...] = ()
    """The presets that the name could also mean, such as h100-pcie for H100."""

    @property
    def price_per_device_hour(self) -> float:
        """The price of one of its devices for an hour."""
        if self.priced_by == "device":
            return self.price_per_hour
        return self.price_per_hour / self.devices

    @property
    def is_pricing_assumed(self) -> bool:
        """Whether the price could also be that of each of its devices."""
        return self.devices > 1 and not (self.is_pricing_stated or self.is_machine)

    def devices_to_rent(self, wanted: int) -> int:
        """Return the fewest devices that can be rented to have so many."""
        return -(-wanted // self.devices) * self.devices


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """This is a row that is not ranked, with the reason as a sentence."""

    line: int
    written: str
    reason: str

    def __str__(self) -> str:
        row = f"line {self.line}, {self.written}" if self.written else f"line {self.line}"
        return f"{row}: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class PriceList:
    """This is all that was read from `plan.prices`."""

    path: str
    offers: tuple[Offer, ...]
    left_out: tuple[LeftOut, ...]
    currency: str | None
    """A code such as EUR, or a sign that several currencies share, if the table shows either."""
    remarks: tuple[str, ...] = ()
    """What else the reader should know of how the table was read and the offers were sized."""

    @property
    def title(self) -> str:
        """The table's name for a reader."""
        return "standard input" if self.path == "-" else self.path
