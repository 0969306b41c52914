from dataclasses import dataclass

import pytest

from autotune.cli.main import COMMANDS
from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from reference import settings
from reference.page import PAGE, render


@dataclass(frozen=True)
class HalfDocumented:
    size_bytes: int = 1
    """How large it is."""
    colour: str = "red"


def test_the_page_is_what_the_code_generates():
    assert PAGE.read_text(encoding="utf-8") == render(), "Run scripts/write_reference.py."


def test_every_command_and_setting_is_on_the_page():
    config = to_config(load_request([]))
    keys = [f"{section}.{key}" for section, values in config.items() for key in values or ()]
    commands = [f"autotune {name}" for name in COMMANDS]
    text = PAGE.read_text(encoding="utf-8")
    assert [name for name in keys + commands if f"`{name}" not in text] == []


def test_a_setting_without_a_docstring_stops_the_generator(monkeypatch):
    monkeypatch.setitem(settings.SECTIONS, "box", HalfDocumented)
    found = settings.settings_of("box")
    assert str(next(found)) == "`box.size` = `1`: How large it is."
    with pytest.raises(ValueError, match=r"HalfDocumented\.colour needs an attribute docstring"):
        next(found)
