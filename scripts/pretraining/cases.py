"""The runs that are traced. Each isolates one mechanism, in a model of few layers."""

from dataclasses import dataclass, replace
from functools import cached_property

from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.request import load_request
from autotune.priors.columns import Recipes, as_float
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.peak import StageMemory
from autotune.priors.memory.workspaces import cublas_bytes
from autotune.priors.pipeline import stage_at
from autotune.priors.stages import Stage
from autotune.schema.recipe import Choice
from autotune.schema.run import Run
from autotune.tuning.runners.script_trace.process import TracedRank, TracingProcess, Untraced
from pretraining.tracing import trace_export

COMMON = "cluster=h100 cluster.devices=8 framework.activation_factor=1"
# Transformer Engine needs a GPU, so Megatron is traced and estimated with its own layers.
FRAMEWORKS = {
    "megatron": "framework=megatron framework.layer_library=megatron model.dropout=0",
    "torchtitan": "framework=torchtitan",
}
# A small vocabulary leaves most of the memory to the layers.
GPT = "model=gpt2 model.layers=4 model.vocab=8192 job.seq_len=1024"
GPT_WITH_DROPOUT = f"{GPT} model.dropout=0.1"
LLAMA = "model=llama3-8b model.layers=4 model.vocab=8192 job.seq_len=8192"
SHORT_LLAMA = "model=llama3-8b model.layers=6 model.vocab=32768 job.seq_len=512"
LLAMA_WITH_LOGITS = "model=llama3-8b model.layers=2 job.seq_len=8192"
DEEP_LLAMA = "model=llama3-8b model.layers=8 model.vocab=8192 job.seq_len=8192"
QWEN_MOE = "model=qwen3-30b-a3b model.layers=3 model.experts=16 model.vocab=8192 job.seq_len=8192"
DEEP_QWEN_MOE = f"{QWEN_MOE} model.layers=8"
DEEPSEEK = (
    "model=deepseek-v3 model.layers=3 model.dense_layers=1 model.hidden=2048 model.heads=32 "
    "model.kv_heads=32 model.ffn_hidden=8192 model.experts=16 model.expert_groups=1 "
    "model.expert_groups_per_token=1 model.mtp_layers=0 model.vocab=8192 job.seq_len=8192"
)


@dataclass(frozen=True)
class Case:
    """One pipeline stage of one run."""

    target: str
    name: str
    model: str
    recipe: dict[str, Choice]
    stage: int = 0
    micro_batches: int = 2

    @cached_property
    def run(self) -> Run:
        """The run, whose other recipe fields are the framework's defaults."""
        fields = {"micro_batch": 1, "precision": "bf16", **self.recipe}
        replicas = 8 // (fields.get("tp", 1) * fields.get("pp", 1))
        global_batch = self.micro_batches * fields["micro_batch"] * replicas
        words = f"{COMMON} {FRAMEWORKS[self.target]} {self.model} job.global_batch={global_batch}"
        request = load_request(words.split())
        run = request.run(stated_recipe(fields, request.problem, {}))
        return replace(run, problem=request.problem)  # a trial's has no profile

    @property
    def rank(self) -> int:
        """The first rank of the stage."""
        return self.stage * self.run.problem.cluster.devices // self.run.recipe.pp

    @cached_property
    def _stage(self) -> Stage:
        return stage_at(Layouts(self.run.problem, Recipes.of([self.run.recipe])), self.stage)

    @cached_property
    def memory(self) -> StageMemory:
        """The prior's estimate."""
        return StageMemory(self._stage, Activations(self._stage.layouts))

    def trace(self, process: TracingProcess) -> TracedRank | Untraced:
        """Return the rank's memory, without what Transformer Engine or a data loader would add."""
        flags = ["--no-create-attention-mask-in-dataloader"] if self.target == "megatron" else []
        return trace_export(process, self.run, self.rank, flags, keeps_placeholders=False)

    def estimated_bytes(self) -> float:
        """Return the prior's allocated peak, without the workspaces that a fake GPU lacks."""
        return as_float(self.memory.allocated_bytes - cublas_bytes(self._stage))


def _megatron(
    name: str, model: str, stage: int = 0, micro_batches: int = 2, **recipe: Choice
) -> Case:
    return Case("megatron", name, model, recipe, stage, micro_batches)


def _torchtitan(
    name: str, model: str, stage: int = 0, micro_batches: int = 1, **recipe: Choice
) -> Case:
    return Case("torchtitan", name, model, recipe, stage, micro_batches)


CASES = (
    _megatron("no dropout", GPT, micro_batch=16),
    _megatron("dropout", GPT_WITH_DROPOUT, micro_batch=16),
    _megatron("unfused attention", GPT, micro_batch=16, attention_kernel="math"),
    _megatron(
        "unfused attention, dropout", GPT_WITH_DROPOUT, micro_batch=16, attention_kernel="math"
    ),
    _megatron(
        "attention recompute",
        GPT_WITH_DROPOUT,
        micro_batch=16,
        attention_kernel="math",
        recompute="attention",
    ),
    _megatron("SwiGLU and GQA", LLAMA, micro_batch=2),
    _megatron("full recompute", LLAMA, micro_batch=4, recompute="full"),
    _megatron("recompute mlp", LLAMA, micro_batch=4, recompute_modules="mlp"),
    _megatron("logits", LLAMA_WITH_LOGITS),
    _megatron("tp", LLAMA, micro_batch=4, tp=4, sequence_parallel=False),
    _megatron("tp and sp", LLAMA, micro_batch=4, tp=4),
    _megatron("tp and logits", LLAMA_WITH_LOGITS, micro_batch=4, tp=4),
    _megatron("1F1B, first stage", DEEP_LLAMA, 0, 6, pp=4),
    _megatron("1F1B, last stage", DEEP_LLAMA, 3, 6, pp=4),
    _megatron("interleaved, first stage", DEEP_LLAMA, 0, 4, pp=2, vpp=2),
    _megatron("interleaved, last stage", DEEP_LLAMA, 1, 4, pp=2, vpp=2),
    _megatron("DDP", SHORT_LLAMA, zero=0),
    _megatron("distributed optimizer", SHORT_LLAMA, zero=1),
    _megatron("Megatron-FSDP", SHORT_LLAMA, zero=3),
    _megatron("16-bit gradients", SHORT_LLAMA, zero=0, grad_dtype="bf16"),
    _megatron("16-bit gradients, distributed", SHORT_LLAMA, tp=4, grad_dtype="bf16"),
    _megatron("experts, alltoall", QWEN_MOE, ep=8),
    _megatron("experts, allgather", QWEN_MOE, ep=8, moe_dispatcher="allgather"),
    _megatron("expert_tp 1 under tp 4", QWEN_MOE, micro_batch=2, tp=4, ep=2, expert_tp=1),
    _megatron("expert_tp 2", QWEN_MOE, micro_batch=2, tp=2, ep=4, expert_tp=2),
    _megatron("moe_overlap", DEEP_QWEN_MOE, ep=8, moe_overlap=True),
    _megatron("moe_overlap, interleaved", DEEP_QWEN_MOE, 0, 4, pp=2, vpp=2, ep=4, moe_overlap=True),
    _megatron("recompute moe", QWEN_MOE, ep=8, recompute_modules="moe"),
    _megatron("MLA and shared experts", DEEPSEEK, ep=8),
    _megatron("recompute mla_up_proj", DEEPSEEK, ep=8, recompute_modules="mla_up_proj"),
    _megatron("recompute shared_experts", DEEPSEEK, ep=8, recompute_modules="shared_experts"),
    _megatron("recompute layernorm", DEEPSEEK, ep=8, recompute_modules="layernorm"),
    _megatron("MTP", f"{LLAMA_WITH_LOGITS} model.mtp_layers=1"),
    _megatron("tied embeddings", f"{LLAMA_WITH_LOGITS} model.tied_embeddings=true job.seq_len=512"),
    _torchtitan("FSDP", SHORT_LLAMA, recompute="none"),
    _torchtitan("FSDP, accumulation", SHORT_LLAMA, 0, 2, recompute="none"),
    _torchtitan("ZeRO-2", SHORT_LLAMA, zero=2, recompute="none"),
    _torchtitan("no recompute", LLAMA, micro_batch=2, recompute="none"),
    _torchtitan("selective recompute", LLAMA, micro_batch=2, recompute="selective"),
    _torchtitan("full recompute", LLAMA, micro_batch=2, recompute="full"),
    _torchtitan("whole loss", LLAMA_WITH_LOGITS, fused_loss=False),
    _torchtitan("chunked loss", LLAMA_WITH_LOGITS, micro_batch=2, fused_loss=True),
    _torchtitan("experts", QWEN_MOE, ep=8, recompute="none"),
    _torchtitan("experts, selective recompute", QWEN_MOE, ep=8),
    _torchtitan("unspread experts, selective recompute", QWEN_MOE),
    _torchtitan("tp and sp", LLAMA, micro_batch=4, tp=4, recompute="none"),
    _torchtitan("tp and logits", LLAMA_WITH_LOGITS, micro_batch=4, tp=4, recompute="full"),
)
