"""Write one setting as a fine-tuning tool's key and value, from the table in keys.py."""

from typing import Any

from autotune.frameworks.transformers.keys import (
    ACCELERATE_KEYS,
    SHARDING_KEYS,
    TOOLS,
    TRANSFORMERS,
    Key,
    Tool,
)
from autotune.schema.framework import Framework
from autotune.schema.recipe import as_typed

# Scripts may borrow these from TRL, but the Trainer itself leaves adapters to PEFT.
NOT_THE_TRAINERS = ("adapter", "quantised", "dora", "lora_rank", "lora_targets")


def tool_of(framework: Framework) -> Tool | None:
    """Return the fine-tuning tool that a profile describes, if it describes one."""
    return TOOLS[framework.tool] if framework.tool else None


class ToolWords:
    """This looks up settings among the keys of a fine-tuning framework."""

    def __init__(self, framework: Framework) -> None:
        tool = tool_of(framework)
        assert tool is not None, "only for a fine-tuning tool"
        self.tool = tool
        self._command_keys = framework.command_keys

    def key(self, setting: str) -> Key | None:
        """Return the key that the user's command has, or else the one that users know."""
        in_accelerate = ACCELERATE_KEYS.get(setting)
        if in_accelerate and in_accelerate.name in self._command_keys:
            return in_accelerate
        if setting in SHARDING_KEYS:
            return self.tool.sharding_keys.get(setting, SHARDING_KEYS[setting])
        key = self.tool.keys.get(setting)
        if key is None or (self.tool is TRANSFORMERS and setting in NOT_THE_TRAINERS):
            return None
        # An older key for the attention back end can name only one of them.
        if setting != "attn_implementation":
            for candidate in key.with_older:
                if candidate.name in self._command_keys:
                    return candidate
        return key.best_known

    def default(self, setting: str) -> Any:
        """Return the setting's value, in our terms, where it is not stated."""
        key = self.tool.keys.get(setting) or SHARDING_KEYS.get(setting)
        return key.default if key else None

    def say(self, setting: str, value: Any, otherwise: str = "") -> str:
        """Return `key=value`, or the plain words in `otherwise` if the tool has no such key."""
        key = self.key(setting)
        if key is None:
            return otherwise or in_plain_words(setting, value)
        switch = self.attention_switch if setting == "attn_implementation" else None
        if switch and value in switch.spellings:
            key = switch
        return f"{key.name}={as_typed(key.spelled(value))}"

    @property
    def attention_switch(self) -> Key | None:
        """The older key that turns on the command's back end, such as `flash_attention`."""
        _, *older = self.tool.keys["attn_implementation"].with_older
        return next((key for key in older if key.name in self._command_keys), None)


def in_plain_words(name: str, value: Any) -> str:
    """Return words such as "no padding free", for a setting that has neither key nor phrase."""
    words = name.replace("_", " ")
    if isinstance(value, bool):
        return words if value else f"no {words}"
    return f"{words} {as_typed(value)}"
