"""These are the limits of trials in the Hugging Face Trainer, beside those of its export."""

from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec

from autotune.frameworks.limits import Limit
from autotune.frameworks.transformers.adapters import targets_unknown_to_peft
from autotune.frameworks.transformers.architectures import config_of
from autotune.frameworks.transformers.libraries import library_of
from autotune.schema.attention_kernels import NAMED_KERNELS, PACKAGES
from autotune.schema.errors import BadInput
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.problem import Problem

TRL_TASKS = ("dpo", "reward", "grpo")
COMPLETIONS_PER_PROMPT = 8  # TRL's default


@cache
def is_installed(module: str) -> bool:
    """Return whether a module could be imported. Ray's workers have the driver's packages."""
    return find_spec(module) is not None


def _has_gpu_kernels(problem: Problem, module: str) -> bool:
    return problem.cluster.platform != "cpu" and is_installed(module)


@cache
def has_distribution(name: str) -> bool:
    """Return whether pip has installed this. FlashAttention 2 and 4 share their module's name."""
    return any(True for _ in distributions(name=name))


def _needs_its_package(kernel: str) -> Limit:
    """Return the limit without which transformers would download a kernel from the hub."""
    package = PACKAGES[kernel]
    return Limit(
        f"a trial of {kernel} needs {package.name}. Install it with {package.how_to_install}",
        lambda _, attention_kernel: attention_kernel != kernel or has_distribution(package.name),
    )


def _has_sdpa(model: Model) -> bool:
    """Return whether transformers can run the model's attention in torch's fused kernel."""
    profile = model.profiled
    if profile is None or profile.failure:
        return not model.attention_sinks
    return any(block["figures"]["attention"] for block in profile.blocks)


TRIAL_LIMITS = (
    Limit(
        "trials run DDP and FSDP2. To measure another library, use `autotune sweep -- COMMAND`",
        lambda problem, sharding_backend: library_of(problem, sharding_backend) == "fsdp2",
    ),
    Limit(
        "an in-place loss needs a GPU and Liger (`pip install liger-kernel`)",
        lambda problem, loss_kernel: (
            loss_kernel != "in_place" or _has_gpu_kernels(problem, "liger_kernel")
        ),
    ),
    Limit(
        "this model has no SDPA, so a trial runs its eager code",
        lambda problem, attention_kernel: attention_kernel == "math" or _has_sdpa(problem.model),
    ),
    Limit(
        "diffusers has no eager attention to choose",
        lambda problem, attention_kernel: (
            attention_kernel != "math"
            or problem.model.kind != "diffusion"
            or not _has_sdpa(problem.model)
        ),
    ),
    Limit(
        "a trial offloads only from a GPU, since FSDP pins the host's memory",
        lambda problem, offload: offload == "none" or problem.cluster.platform != "cpu",
    ),
    Limit(
        "a trial in fp16 or fp8 needs a GPU, since Accelerate would compute in fp32 on a CPU",
        lambda problem, precision: (
            precision in ("fp32", "bf16") or problem.cluster.platform != "cpu"
        ),
    ),
    Limit(
        "packed rows need a GPU and FlashAttention (`pip install flash-attn`), or eager attention",
        lambda problem, attention_kernel: (
            attention_kernel != "flash"
            or not problem.job.packing
            or _has_gpu_kernels(problem, "flash_attn")
        ),
    ),
    *(_needs_its_package(kernel) for kernel in PACKAGES),
    Limit(
        "trials leave the attention of diffusers as it is",
        lambda problem, attention_kernel: (
            attention_kernel not in NAMED_KERNELS or problem.model.kind != "diffusion"
        ),
    ),
    Limit(
        "a fused norm needs a GPU and Liger (`pip install liger-kernel`)",
        lambda problem, fused_norm: not fused_norm or _has_gpu_kernels(problem, "liger_kernel"),
    ),
    Limit(
        "a fused loss needs a GPU and Liger (`pip install liger-kernel`)",
        lambda problem, fused_loss: (
            not fused_loss
            or problem.job.task in TRL_TASKS
            or _has_gpu_kernels(problem, "liger_kernel")
        ),
    ),
    Limit(
        "a trial with GaLore needs `pip install galore-torch`",
        lambda _, optimizer: not optimizer.startswith("galore") or is_installed("galore_torch"),
    ),
)


def completions_per_prompt(job: Job) -> int:
    """Return the size of GRPO's groups: the divisor of the batch that is nearest TRL's default."""
    sizes = [size for size in range(2, job.global_batch + 1) if job.global_batch % size == 0]
    return min(sizes, key=lambda size: abs(size - COMPLETIONS_PER_PROMPT))


def _check_buildable(model: Model) -> None:
    config_of(model)
    source = model.profiled.remote_source if model.profiled else None
    if source and not model.trust_remote_code:
        raise BadInput(
            f"Trials of {model.name} would run the Python files in {source}. "
            "If you trust that code, let it run with model.trust_remote_code=true."
        )


def check_trainable_in_transformers(problem: Problem) -> None:
    """Raise BadInput if the Trainer's trials cannot run the problem, whatever the recipe."""
    job, platform = problem.job, problem.cluster.platform
    _check_buildable(problem.model)
    unsupported = {
        f"cluster.platform={platform}": platform in ("hpu", "mps"),
        f"job.vllm_share={job.vllm_share}": job.vllm_share is not None,
        "job.group_by_length=true": job.group_by_length and job.padded,
        f"job.kbit_upcast with job.task={job.task}": problem.kbit_upcast and job.task in TRL_TASKS,
        "job.lengths with job.task=grpo": job.lengths and job.task == "grpo",
        "job.global_batch=1 with job.task=grpo": job.global_batch == 1 and job.task == "grpo",
        "job.lengths with job.image_tokens": job.lengths and job.image_tokens,
        f"job.packing with job.task={job.task}": job.packing and job.task != "lm",
        f"job.image_tokens with job.task={job.task}": job.image_tokens and job.task in TRL_TASKS,
    }
    if settings := [setting for setting, is_set in unsupported.items() if is_set]:
        raise BadInput(
            f"Trials cannot run {' or '.join(settings)}. `autotune plan` predicts such a job, "
            "and `autotune sweep -- COMMAND` tunes your own command for it."
        )
    if targets := targets_unknown_to_peft(problem):
        raise BadInput(
            f"PEFT cannot be told to put job.adapter={job.adapter} on this model's "
            f"{', '.join(targets)}. Name the other matrices in job.lora_targets."
        )
    if job.task in TRL_TASKS and not is_installed("trl"):
        raise BadInput(
            f"Trials of job.task={job.task} run TRL's own trainer, which is not installed. "
            "Run `pip install trl`, or use `autotune plan`, which needs none."
        )
    if job.adapter == "qlora" and not is_installed("bitsandbytes"):
        raise BadInput(
            "Trials of job.adapter=qlora in transformers need bitsandbytes, which is not "
            "installed. Run `pip install bitsandbytes`, or use framework=native."
        )
