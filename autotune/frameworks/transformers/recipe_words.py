"""Write a recipe in a fine-tuning tool's keys. What has no key there gets plain words."""

from collections.abc import Callable, Mapping
from typing import Any

from autotune.frameworks.transformers.attention import implementation_of
from autotune.frameworks.transformers.configs import DTYPES, OPTIMIZERS
from autotune.frameworks.transformers.keys import AXOLOTL, LLAMAFACTORY, TRL
from autotune.frameworks.transformers.libraries import library_of
from autotune.frameworks.transformers.settings import (
    FUSED_ADAMW,
    SWITCH_BY_FIELD,
    SWITCHES,
    implied_fields,
)
from autotune.frameworks.transformers.tool_words import ToolWords, in_plain_words
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import DECLARATIONS, EXTRA_PREFIX, RECIPE_FIELDS, Recipe, as_typed

FIRST_FIELDS = ("micro_batch", "recompute", "zero", "sharding_backend", "offload")
# Each of these fields is one setting in the table of keys.
SETTING_BY_FIELD = {
    "micro_batch": "micro_batch",
    "compile": "compile",
    "expert_kernel": "expert_kernel",
    "sync_each_batch": "sync_each_batch",
    "offload_share": "deepspeed_share",
}
# The plain words for a field's value, where the field's own name would not do.
PHRASES = {
    "tp": "tensor parallel over {}",
    "cp": "context parallel over {}",
    "shard_group": "sharded in groups of {}",
    "expert_kernel": "{} experts",
    "loss_kernel": "{} loss",
    "scaling": "{} scaling",
    "grad_dtype": "{} gradients",
    "collective_dtype": "{} collectives",
}
KERNEL_NAMES = {
    "flash1": "FlashAttention 1",
    "flash3": "FlashAttention 3",
    "flash4": "FlashAttention 4",
    "cudnn": "cuDNN attention",
    "flex": "FlexAttention",
}
LIGER = "use_liger_kernel"


class RecipeWords:
    """This puts the values of one recipe, as `Recipe.values` has them, into words."""

    def __init__(self, problem: Problem, values: Mapping[str, Any]) -> None:
        self._problem = problem
        self._values = values
        self._words = ToolWords(problem.framework)
        self._library = library_of(problem, values["sharding_backend"])
        self._switches = {
            name.removeprefix(EXTRA_PREFIX): value
            for name, value in values.items()
            if name.startswith(EXTRA_PREFIX)
        }

    def of_the_recipe(self) -> list[str]:
        """Return the micro-batch and checkpointing, and then all that is not the tool's default."""
        recipe, default = Recipe.of(self._values), self._problem.framework.default_recipe
        implied = self._implied_values()
        words: list[str] = []
        for field in dict.fromkeys((*FIRST_FIELDS, *RECIPE_FIELDS)):
            if field in implied:
                is_shown = self._values[field] != implied[field]
            else:
                is_shown = _differs(field, recipe, default)
            if is_shown or field in ("micro_batch", "recompute"):
                words += self.of_field(field)
        for name, value in self._switches.items():
            if value != self._words.default(name):
                words += self.of_field(EXTRA_PREFIX + name)
        return list(dict.fromkeys(words))

    def of_field(self, field: str) -> list[str]:
        """Return the words for one field or switch, whether or not it has its default."""
        value, words = self._values[field], self._words
        if field.startswith(EXTRA_PREFIX):
            name = field.removeprefix(EXTRA_PREFIX)
            return [words.say(name, value) if name in SWITCHES else f"{name}={as_typed(value)}"]
        if field in SETTING_BY_FIELD:
            return [words.say(SETTING_BY_FIELD[field], value, _phrase(field, value))]
        writers: dict[str, Callable[[Any], list[str]]] = {
            "recompute": self._checkpointing,
            "zero": self._stage,
            "sharding_backend": self._sharding_backend,
            "offload": self._offload,
            "dp_overlap": self._overlap,
            "attention_kernel": self._attention,
            "fused_norm": self._norm,
            "fused_loss": self._fused_loss,
            "loss_kernel": self._loss_kernel,
            "optimizer": self._optimizer,
            "precision": self._precision,
            "master_weights": self._master_weights,
            "collective_dtype": self._collective_dtype,
        }
        return writers[field](value) if field in writers else [_phrase(field, value)]

    def name_of(self, field: str) -> str:
        """Return the tool's key for a field or a switch, or plain words if it has no one key."""
        name = field.removeprefix(EXTRA_PREFIX)
        if name != field and name not in SWITCHES:
            return name
        settings = {**SETTING_BY_FIELD, **SWITCH_BY_FIELD, "recompute": "checkpointing"}
        settings["zero"] = f"{self._library}_stage"
        settings["fused_loss"] = self._loss_setting() or "fused_loss"
        key = self._words.key(settings.get(name, name))
        return key.name if key else name.replace("_", " ")

    def _implied_values(self) -> dict[str, Any]:
        """Return the values that go without saying, where those are not the profile's defaults."""
        framework, values = self._problem.framework, self._values
        implied: dict[str, Any] = {"zero": 0, "offload": "none", "compile": False}
        implied |= {"attention_kernel": "flash", "collective_dtype": None}
        implied["precision"] = "bf16" if self._words.default("bf16") else "fp32"
        if not self._problem.model.experts:
            implied["expert_kernel"] = values["expert_kernel"]
        sharding_adds_masters = framework.needs.get("zero", {}).get("master_weights") == (True,)
        if self._problem.job.adapter != "none" or (values["zero"] and sharding_adds_masters):
            implied["master_weights"] = True
        switches = {name: self._words.default(name) for name in SWITCHES} | self._switches
        by_switches = implied_fields(switches)
        for field, switch in SWITCH_BY_FIELD.items():
            if switch in self._switches:
                implied[field] = by_switches[field]
        if "attn_implementation" in self._switches and values["attention_kernel"] in NAMED_KERNELS:
            implied["attention_kernel"] = values["attention_kernel"]  # The switch names it.
        if switches[LIGER] or (values["fused_norm"] and self._words.key("fused_norm") is None):
            implied["fused_loss"] = True
        return implied

    def _checkpointing(self, recompute: str) -> list[str]:
        words = [self._words.say("checkpointing", recompute != "none")]
        return words if recompute in ("none", "full") else [*words, f"{recompute} checkpointing"]

    def _stage(self, zero: int) -> list[str]:
        if zero == 0 and self._values["sharding_backend"] != "deepspeed":
            return ["no sharding"]
        if zero == 1 and self._library != "deepspeed":
            return ["sharded optimizer"]
        return [self._words.say(f"{self._library}_stage", zero)]

    def _sharding_backend(self, backend: str | None) -> list[str]:
        if backend is None:
            return ["the default sharding library"]
        if backend != "deepspeed":
            return [self._words.say("fsdp_version", int(backend.removeprefix("fsdp")))]
        return self._stage(self._values["zero"])

    def _offload(self, offload: str) -> list[str]:
        parts, say = offloaded(offload), self._words.say
        if not parts:
            return ["no offload"]
        words = []
        if "activations" in parts:
            words.append(say("offloads_activations", True, "activations offloaded"))
        state = [part for part in ("optimizer", "parameters") if part in parts]
        if self._library == "deepspeed":
            device = "nvme" if "disk" in parts else "cpu"
            words += [say(f"deepspeed_{part}", device) for part in state]
        elif len(state) == 2 and "disk" not in parts:
            words.append(say("fsdp_offload", True))
        elif state:
            place = " to disk" if "disk" in parts else ""
            words.append(f"{' and '.join(state)} offloaded{place}")
        return words

    def _overlap(self, is_on: bool) -> list[str]:
        if self._library == "deepspeed":
            return [self._words.say("deepspeed_overlap", is_on)]
        return [in_plain_words("overlap of communication", is_on)]

    def _attention(self, kernel: str) -> list[str]:
        has_few_values = self._words.tool is LLAMAFACTORY
        if kernel in ("flash1", "cudnn") or (has_few_values and kernel in KERNEL_NAMES):
            return [KERNEL_NAMES[kernel]]
        implementation = implementation_of(kernel, is_packed=self._problem.job.packing)
        return [self._words.say("attn_implementation", implementation)]

    def _collective_dtype(self, dtype: str | None) -> list[str]:
        if self._library != "deepspeed":
            return [_phrase("collective_dtype", dtype or "unquantised")]
        settings = ("deepspeed_quantised_weights", "deepspeed_quantised_gradients")
        return [self._words.say(setting, dtype is not None) for setting in settings]

    def _norm(self, is_fused: bool) -> list[str]:
        return [self._words.say("fused_norm" if self._words.key("fused_norm") else LIGER, is_fused)]

    def _fused_loss(self, is_fused: bool) -> list[str]:
        setting, has_liger_norm = self._loss_setting(), self._values["fused_norm"]
        if setting is None or (setting == LIGER and has_liger_norm and not is_fused):
            return ["chunked loss" if is_fused else "full logits"]
        words = self._words.say(setting, is_fused)
        # Liger's one switch also turns on its other kernels, which the estimate then leaves out.
        is_for_the_loss_alone = setting == LIGER and is_fused and not has_liger_norm
        return [f"{words} for the loss" if is_for_the_loss_alone else words]

    def _loss_setting(self) -> str | None:
        """Return the setting that keeps the whole logits from being built, if there is one."""
        problem, tool = self._problem, self._words.tool
        if tool is AXOLOTL:
            return "chunked_loss"
        # Liger's acts only where the model computes the loss, and DPO's loss_type is another thing.
        if problem.job.task != "lm":
            return None
        if tool is TRL:  # Only a command of an earlier release can start without it.
            return None if problem.framework.default_recipe.fused_loss else "chunked_loss"
        return LIGER

    def _loss_kernel(self, kernel: str | None) -> list[str]:
        if kernel == "in_place":
            return [self._words.say("in_place_loss", True, "in-place loss")]
        return [_phrase("loss_kernel", kernel or "default")]

    def _optimizer(self, optimizer: str) -> list[str]:
        if optimizer not in OPTIMIZERS:
            return [f"{optimizer} optimizer"]
        is_fused = optimizer == "adamw" and self._problem.framework.fused_optimizer
        return [self._words.say("optim", FUSED_ADAMW if is_fused else OPTIMIZERS[optimizer])]

    def _precision(self, precision: str) -> list[str]:
        if precision == "fp32":
            return [self._words.say("bf16", False)]
        if precision not in ("bf16", "fp16"):
            return [f"{precision} matmuls"]
        return [] if self._is_unmixed() else [self._words.say(precision, True)]

    def _master_weights(self, are_kept: bool) -> list[str]:
        # A tool that does not load fp32 weights unasked has no key that keeps or drops them.
        if are_kept or self._values["precision"] != "bf16" or not self._loads_in_fp32():
            return [in_plain_words("fp32 master weights", are_kept)]
        in_16_bits = self._words.say("dtype", DTYPES["bf16"])
        return [self._words.say("bf16", False), in_16_bits] if self._is_unmixed() else [in_16_bits]

    def _loads_in_fp32(self) -> bool:
        return bool(self._words.default("dtype") == DTYPES["fp32"])

    def _is_unmixed(self) -> bool:
        """Return whether bf16 must be off, since FSDP would keep fp32 weights if it were on."""
        values = self._values
        is_pure_bf16 = values["precision"] == "bf16" and not values["master_weights"]
        has_fsdp = values["zero"] > 0 and self._library != "deepspeed"
        return is_pure_bf16 and has_fsdp and self._loads_in_fp32()


def _differs(field: str, recipe: Recipe, default: Recipe) -> bool:
    """Return whether the recipe differs from the default in a field that matters to it."""
    is_shown = DECLARATIONS[field].label.shown
    if callable(is_shown):
        return is_shown(recipe, default)
    return bool(getattr(recipe, field) != getattr(default, field))


def _phrase(field: str, value: Any) -> str:
    if field in PHRASES and value is not None:
        return PHRASES[field].format(value)
    return in_plain_words(field, value)
