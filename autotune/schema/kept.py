"""A baseline may have settings that no recipe field holds. They are kept, and passed on."""

from dataclasses import dataclass

from autotune.schema.recipe import Choice, as_typed

KeptValue = bool | int | float | str | list[str]


@dataclass(frozen=True, kw_only=True)
class KeptSettings:
    """This is `baseline.kept`, which is filled in when a framework's own settings are read."""

    target: str
    """The framework whose export passes them on."""
    arguments: dict[str, KeptValue]
    """The settings, under that framework's names."""
    made_for: dict[str, Choice]
    """The recipe that they came with. Some suit no other, such as the layers of each stage."""

    def __bool__(self) -> bool:
        """Return whether any setting is kept. If none is, this only says who wrote the baseline."""
        return bool(self.arguments)

    def __str__(self) -> str:
        return ", ".join(
            f"{name}={as_typed(*value) if isinstance(value, list) else as_typed(value)}"
            for name, value in self.arguments.items()
        )
