"""The `job` section describes the training, which stays the same whichever recipe runs it."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from autotune.schema.errors import BadInput, require_at_most, require_positive, suggest
from autotune.schema.lengths import Lengths
from autotune.schema.tasks import TASKS, TaskName

HYPERPARAMETERS = ("learning_rate", "adam_eps", "grad_clip", "seed", "lora_rank", "lora_targets")
"""The settings that a user's script has values of its own for."""
STATED_DROPOUT = "dropout"
"""The name in `job.stated` of `model.dropout`, the one hyperparameter that the model holds."""
DATASET_SETTINGS = ("dataset", "dataset_columns", "tokenizer")
"""The settings that only say where `job.lengths` comes from."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job is the batch, the data and the hyperparameters that all recipes share."""

    seq_len: int
    """The sequence length in tokens, or the longest row if lengths differ. `auto` is 128 on a CPU
    and 4,096 on a GPU, or the longest of `job.lengths`, or a round length that holds 99% of
    `job.dataset`, or the model's limit if that is lower. With `max`, a plan finds the longest that
    fits."""
    global_batch: int
    """The sequences in one optimizer step, over all devices. `auto` is 8 a device, or fewer to stay
    within 4M tokens; where one a device would pass 16M tokens, devices share sequences. It
    counts pairs for `dpo` and `reward`, and completions for `grpo`, as the micro-batch does."""
    task: TaskName = "lm"
    """What is trained. `lm` is pretraining and SFT, and `denoise` is for a diffusion transformer.
    `auto` is the task that the model is built for."""
    prompt_len: int = 0
    """How many of `job.seq_len`'s tokens are the prompt, for `grpo`. The rest are generated."""
    labels: int | None = None
    """The number of classes, for `classify`. By default it is the model's own, or else 2."""
    precompute_reference: bool = False
    """Whether `dpo` scores the data before training, and so needs no reference model in a step."""
    kl_beta: float = 0.0
    """The weight of the KL penalty, for `grpo`. Above 0, a reference model scores each step."""
    vllm_share: float | None = None
    """The share of each device that a colocated vLLM takes to generate, for `grpo`. `null` means
    transformers' `generate`, and 0 a vLLM server on other devices."""
    vllm_tp: int = 1
    """The devices that split each of vLLM's copies of the model."""
    grad_clip: float | None = 1.0
    """The largest gradient norm. `null` turns clipping off."""
    learning_rate: float = 3e-4
    """The learning rate, which is constant."""
    adam_eps: float = 1e-8
    """AdamW's epsilon. In the built-in trainer, betas are 0.9 and 0.95, and weight decay 0.01."""
    seed: int = 0
    """The seed of the initial weights and of the batches."""
    data: str | None = None
    """A UTF-8 or UTF-16 text file to train on, of which the first 16 MiB are used. By default it
    is the language reference that Python ships. Only the built-in trainers' trials read it. To
    plan for your own examples, use `job.dataset`."""
    dataset: str | None = field(default=None, compare=False)
    """A JSONL, JSON, Parquet or CSV file of your examples, or a folder or pattern of shards.
    Their tokens are counted, which gives `job.lengths`, and one epoch as the default of
    `job.tokens`."""
    dataset_columns: tuple[str, ...] = field(default=(), compare=False)
    """The columns of `job.dataset` that make an example, such as `title+body`, if they have no
    usual names. For `dpo` and `reward`, the last two are the chosen and the rejected answer."""
    tokenizer: str | None = field(default=None, compare=False)
    """The folder or hub id of the tokenizer that counts `job.dataset`. By default it is the model's
    own, and a preset has none. `estimate` assumes 4 bytes a token."""
    adapter: Literal["none", "lora", "qlora", "dora"] = "none"
    """The adapter to fine-tune over frozen weights. With `none`, or `full`, all the weights are
    trained."""
    lora_rank: int = 16
    """The rank of the adapter's matrices."""
    lora_targets: tuple[str, ...] = ()
    """The matrices that carry the adapter: any of `query`, `key`, `value`, `out`, `gate`, `up` and
    `down`, or Hugging Face's `q_proj` and so on, and `experts` and `head`. The default, `all`, is
    every matrix of the layers, but none of the MLPs or experts of an MoE model."""
    kbit_upcast: bool | None = None
    """Whether PEFT's `prepare_model_for_kbit_training` runs under `qlora`, which casts the weights
    that are not quantised to fp32. `null` means the framework's habit."""
    fp32_frozen_weights: bool = False
    """Whether the weights under an adapter are loaded in fp32, as TRL loads them unless it is given
    a `dtype`. A command after `--` sets it. Under `qlora` it implies `job.kbit_upcast`."""
    tf32: bool | None = None
    """Whether fp32 matmuls run in TF32. `null` means the framework's habit."""
    lengths: Lengths | None = None
    """The sequences' lengths in tokens, if they differ: a file of lengths, or `MEAN,MAX`."""
    packing: bool = False
    """Whether sequences are packed end to end into full rows, and not padded. It needs
    `job.lengths` or `job.dataset`. `auto` packs only a `job.dataset`."""
    group_by_length: bool = False
    """Whether each batch holds sequences of like length, so that little of it is padding."""
    image_tokens: int = 0
    """How many of each sequence's tokens come from images. With none, a vision tower is only
    stored."""
    freeze_vision: bool = False
    """Whether the vision tower is frozen, so that it only runs forward and has no adapter."""
    source_len: int | None = None
    """The length of an encoder-decoder's input, in tokens. By default it is `job.seq_len`, which
    is the length of its target."""
    expert_imbalance: float | None = 1.0
    """The busiest expert's load over the mean load, at which routing is held. `null` leaves the
    load to the router."""
    tokens: float | None = None
    """The tokens of the whole training, such as `1T`, for its days, cost and energy. With
    `job.dataset`, it is by default one epoch."""
    days: float | None = None
    """The deadline for `job.tokens`, in days. A plan says whether it is met, and with
    `cluster.devices=min` finds the fewest devices that meet it."""
    stated: tuple[str, ...] = field(default=(), compare=False)
    """The hyperparameters that an export writes even at their defaults, such as `[seed]`. Any that
    is typed on the command line is added."""

    def __post_init__(self) -> None:
        require_positive(
            "job",
            seq_len=self.seq_len,
            global_batch=self.global_batch,
            grad_clip=self.grad_clip,
            learning_rate=self.learning_rate,
            adam_eps=self.adam_eps,
            lora_rank=self.lora_rank,
            tokens=self.tokens,
            days=self.days,
            source_len=self.source_len,
            labels=self.labels,
            vllm_tp=self.vllm_tp,
        )
        if self.days and not self.tokens:
            raise BadInput(
                f"job.days={self.days:g} needs the tokens to train on in that time. "
                "Add job.tokens, such as job.tokens=2T."
            )
        self._check_task()
        if not 0 <= self.image_tokens <= self.seq_len:
            raise BadInput(
                f"job.image_tokens={self.image_tokens} must be from 0 to "
                f"job.seq_len={self.seq_len}, since it counts a part of each sequence."
            )
        require_at_most("job", 2**24, seq_len=self.seq_len, global_batch=self.global_batch)
        if self.expert_imbalance is not None and not self.expert_imbalance >= 1:
            raise BadInput(
                f"job.expert_imbalance={self.expert_imbalance} must be at least 1: "
                "it is the busiest expert's load over the mean, so 1.2 is 20% more."
            )
        if self.packing and self.lengths is None:
            raise BadInput(
                "job.packing=true needs job.lengths or job.dataset: "
                "without it every sequence already fills its row."
            )
        if self.lengths and self.lengths.max > self.seq_len:
            raise BadInput(
                f"job.lengths reaches {self.lengths.max}, "
                f"which is more than job.seq_len={self.seq_len}."
            )
        if not 0 <= self.seed < 2**32:
            raise BadInput(f"job.seed={self.seed} must be from 0 to {2**32 - 1}.")
        for name in self.stated:
            if name not in (*HYPERPARAMETERS, STATED_DROPOUT):
                raise BadInput(f"job.stated has {name}. {suggest(name, HYPERPARAMETERS)}")

    def _check_task(self) -> None:
        if self.task == "grpo" and not 0 <= self.prompt_len < self.seq_len:
            raise BadInput(
                f"job.prompt_len={self.prompt_len} must be from 0 to {self.seq_len - 1}, since "
                f"job.seq_len={self.seq_len} counts the prompt and the completion together."
            )
        if not self.kl_beta >= 0:
            raise BadInput(f"job.kl_beta={self.kl_beta} must be 0 or more, such as 0.04.")
        if self.vllm_share is not None and not 0 <= self.vllm_share < 1:
            raise BadInput(
                f"job.vllm_share={self.vllm_share} must be at least 0 and below 1, since "
                "training needs the rest of the device. TRL's default is 0.3."
            )
        if self.packing and self.task not in ("lm", "mlm"):
            raise BadInput(
                f"job.packing=true does not go with job.task={self.task}, which scores each "
                "sequence in a row of its own. Set job.packing=false."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the settings to store. They hold a dataset's lengths, and so need no dataset."""
        return {name: value for name, value in asdict(self).items() if name not in DATASET_SETTINGS}

    def states(self, name: str) -> bool:
        """Return whether the user chose this hyperparameter, and did not just get our default."""
        return name in self.stated or getattr(self, name) != getattr(Job, name)

    @property
    def sequences_per_example(self) -> int:
        """Return the sequences in each of the examples that a batch counts. A pair has two."""
        return TASKS[self.task].sequences

    @property
    def example_len(self) -> int:
        """Return the tokens in one of those examples, if its sequences have the full length."""
        return self.sequences_per_example * self.seq_len

    @property
    def sequences_per_step(self) -> int:
        """Return the sequences in one optimizer step."""
        return self.global_batch * self.sequences_per_example

    @property
    def tokens_per_step(self) -> int:
        """Return the tokens in one optimizer step, without any padding."""
        tokens_per_row = self.padded.mean if self.padded else self.seq_len
        return round(tokens_per_row * self.sequences_per_step)

    @property
    def padded(self) -> Lengths | None:
        """Return the lengths if each sequence is padded in a row of its own, or else None."""
        return None if self.packing else self.lengths

    @property
    def attended_len(self) -> int:
        """Return the sequence length that decides attention's cost for the mean token."""
        return round(self.lengths.token_weighted_mean) if self.lengths else self.seq_len
