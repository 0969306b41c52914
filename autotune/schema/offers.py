"""An offer is a row of `plan.prices`."""


class Offer:
    """This is a device or an instance with its hourly price."""
