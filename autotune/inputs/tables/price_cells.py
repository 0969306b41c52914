"""Read the currency and the units that stand round a price, in its cell or in its header."""

import re
from typing import NamedTuple

from autotune.inputs.tables.number_formats import SPACERS
from autotune.schema.offers import PricedBy

SIGNS_BY_CODE = {
    "USD": "us$",
    "CAD": "ca$ c$",
    "AUD": "au$ a$",
    "SGD": "s$",
    "HKD": "hk$",
    "NZD": "nz$",
    "BRL": "r$",
    "EUR": "€ euro euros",
    "GBP": "£",
    "INR": "₹",
    "KRW": "₩",
    "RUB": "₽",
    "CNY": "元 rmb",
    "JPY": "円",
    "PLN": "zł",
    "$": "dollars",
}
CODE_BY_SIGN = {sign: code for code, signs in SIGNS_BY_CODE.items() for sign in signs.split()}
CODES_BY_SHARED_SIGN = {"$": ("USD", "CAD", "AUD", "SGD", "HKD", "NZD"), "¥": ("JPY", "CNY")}
CODES = "usd|eur|gbp|jpy|cny|inr|krw|chf|cad|aud|sgd|hkd|nzd|brl|rub|pln|sek|nok|dkk|czk|ils|aed"
CURRENCY = re.compile(
    rf"(?<![a-z])(?:{CODES}|euros?|rmb|dollars|zł)(?![a-z])"
    r"|(?<![a-z])(?:us|ca|c|au|a|s|hk|nz|r)\$|[$€£¥₹₩₽元円]"
)
PERIODS_BY_HOURS = {
    1 / 3600: "s sec secs second seconds",
    1 / 60: "minute minutes mins",
    1: "h hr hrs hour hours hourly stunde heure hora",
    24: "day days daily",
    168: "wk week weeks weekly",
    730: "mo mth month months monthly monat mois mes",
    8760: "yr year years yearly annual annually annum jahr",
}
HOURS_BY_PERIOD = {
    word: hours for hours, words in PERIODS_BY_HOURS.items() for word in words.split()
}
DEVICE_WORDS = frozenset({"gpu", "device", "card", "chip", "accelerator", "each"})
ROW_WORDS = frozenset({"instance", "node", "machine", "server", "vm", "total", "row", "cluster"})
FILLER_WORDS = frozenset({"per", "an", "a"})
AMOUNT = re.compile(rf"[.,]?\d(?:[\d.,{SPACERS}]*\d)?(?:e[+-]?\d+)?")
# In "3-month reserved", the month is the length of a contract, and not what the price is for.
CONTRACT_LENGTH = re.compile(r"\d+[ _-]?(?:month|mo|week|day|year|yr)s?")
COUNTED_PERIOD = re.compile(r"(?:per|/)[ _]*([1-9]\d{0,3})[ _-]?([a-z]+)")  # per 30 days
COUNTED_DEVICES = re.compile(r"(?<![a-z\d.])([1-9]\d?)[ _-]?(?:x(?![a-z])|gpus?|devices?)")
PER_DEVICE = re.compile(r"(per|/)[ _]*(gpu|device|card|chip|accelerator)")


class Units(NamedTuple):
    """This is what a cell or a header says of a price. None means that it does not say."""

    currency: str | None = None
    hours: float | None = None
    """The time that the price pays for."""
    priced_by: PricedBy | None = None


def words_in(text: str) -> list[str]:
    """Return the words of a text in lower case, whatever joins them, even in pricePerHour."""
    return re.findall(r"[^\W\d_]+", _spaced(text))


def units_in(text: str) -> Units:
    """Return the units in a text such as "Price (USD/GPU/h)"."""
    signs = CURRENCY.findall(text.lower())
    currencies = {CODE_BY_SIGN.get(sign, sign.upper()) for sign in signs}
    words = _unit_words(text)
    priced_by: PricedBy | None = None
    if ROW_WORDS.intersection(words) or devices_in(text):
        priced_by = "row"
    # "Total GPU price" is the row's, and "instance price per GPU" is a device's.
    if PER_DEVICE.search(_spaced(text)) or (DEVICE_WORDS.intersection(words) and not priced_by):
        priced_by = "device"
    return Units(
        currency=" and ".join(sorted(distinct_currencies(currencies))) or None,
        hours=_hours_in(text),
        priced_by=priced_by,
    )


def devices_in(header: str) -> str:
    """Return the count in a header such as "Price per 8-GPU node", or "" if it has none."""
    count = COUNTED_DEVICES.search(_spaced(header))
    return count[1] if count else ""


def amount_in(cell: str) -> str:
    """Return the number in a cell such as "$2.49 / GPU / hr", or "" if it is not one price."""
    amounts = AMOUNT.findall(cell.lower())
    known = {*HOURS_BY_PERIOD, *DEVICE_WORDS, *ROW_WORDS, *FILLER_WORDS}
    rest = AMOUNT.sub(" ", cell.lower())
    has_other_signs = re.search(r"[^\w\s/()*~'.-]", CURRENCY.sub(" ", rest))
    is_negative = re.match(r"\D*[-(][^\w\s]? ?\d", cell)
    if len(amounts) != 1 or has_other_signs or is_negative:
        return ""
    if not known.issuperset(_unit_words(rest)):
        return ""
    amount: str = amounts[0]
    return f"0{amount}" if amount[0] in ".," else amount


def distinct_currencies(currencies: set[str]) -> set[str]:
    """Return the currencies of one price, without a sign that a code beside it explains."""
    explained = {sign for sign, codes in CODES_BY_SHARED_SIGN.items() if currencies & set(codes)}
    return currencies - explained


def _hours_in(text: str) -> float | None:
    counted = COUNTED_PERIOD.search(_spaced(text))
    if counted and counted[2] in HOURS_BY_PERIOD:
        return int(counted[1]) * HOURS_BY_PERIOD[counted[2]]
    periods = [word for word in _unit_words(text) if word in HOURS_BY_PERIOD]
    # In "annual plan, per hour", the period after "per" is the one that the price is for.
    after_per = [word for word in periods if re.search(rf"(per|/)[ _]*{word}", _spaced(text))]
    return min((HOURS_BY_PERIOD[word] for word in after_per or periods), default=None)


def _spaced(text: str) -> str:
    """Return the text in lower case, with the words of pricePerGPUHour apart."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=GPU)(?=[A-Z][a-z])", " ", text).lower()
    spaced = spaced.replace("(s)", "s").replace("'s", "")  # Neither s is a second.
    # Alone, "min" is the least price.
    return re.sub(r"((?:per|/)[ _\d]*)min\b", r"\1minute", spaced)


def _unit_words(text: str) -> list[str]:
    return words_in(CURRENCY.sub(" ", CONTRACT_LENGTH.sub(" ", _spaced(text))))
