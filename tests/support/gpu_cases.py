"""The runs of the GPU tests are data, so that a machine without a GPU can check their legality."""

from dataclasses import dataclass, field, replace

from autotune.frameworks.legality import completed, legal_values
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.lengths import Lengths
from autotune.schema.model import Model
from autotune.schema.recipe import FP8_SCALINGS
from autotune.schema.units import GIB
from support.parity import JOB, LOSSLESS
from support.problems import ALIGNED_MODELS, DEEPSEEK, GPT_OSS, MODELS, make_problem, make_run

# These are wide enough for the fused and grouped kernels.
GPU_MODELS = {
    "mistral": replace(MODELS["qwen"], layers=4, head_dim=16, sliding_window=5),
    "deepseek": replace(DEEPSEEK, hidden=64, head_dim=16, rope_head_dim=8, expert_ffn_hidden=32),
    "gpt-oss": replace(GPT_OSS, hidden=64, head_dim=16, expert_ffn_hidden=32, sliding_window=8),
}
GROUPED = Model(layers=2, hidden=256, heads=4, kv_heads=2, head_dim=64, ffn_hidden=256, vocab=256)
ATTENTION_MODELS = {
    "grouped": GROUPED,
    "windowed": replace(GROUPED, sliding_window=48),
    "sinks": replace(GROUPED, sliding_window=48, attention_sinks=True),
    "latent": replace(GROUPED, kv_heads=4, head_dim=128, rope_head_dim=64, kv_lora_rank=64),
}
LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 1e-2}
PARITY_JOB = {**JOB, "expert_imbalance": 1.5}


@dataclass(frozen=True)
class Case:
    """A case is a recipe whose losses must follow those of FP32 on one GPU."""

    name: str
    model: Model
    fields: dict
    tolerance: float
    devices: int = 1
    job: dict = field(default_factory=dict)

    def __str__(self):
        fields = " ".join(f"{name}={value}" for name, value in self.fields.items())
        return f"{self.name} on {self.devices}: {fields}"

    def lacks(self, node):
        """Return what the case needs that the node does not have, or None."""
        if self.devices > node.devices:
            return f"{self.devices} GPUs"
        has_nvlink = node.platform == "cuda" and node.topology != "pcie" and node.link_gb_per_s
        if self.fields.get("tp_overlap") and not has_nvlink:
            return "NVLink"
        if self.fields.get("compile") and "bf16" not in node.formats:
            return "a GPU with BF16"
        if kernel := self.fields.get("attention_kernel"):
            run = self.run(node)
            legal = legal_values(
                run.problem, "attention_kernel", run.recipe.values, for_trials=True
            )
            if not legal.allows(kernel):
                return f"another machine, since {legal.refusal('attention_kernel', kernel)}"
        return None

    def run(self, node):
        return self._run(node, self.devices, {"micro_batch": 2, **self.fields})

    def reference_run(self, node):
        optimizer = self.fields.get("optimizer", "adamw").removesuffix("8bit")
        return self._run(node, 1, {"micro_batch": 8, "precision": "fp32", "optimizer": optimizer})

    def _run(self, node, devices, fields):
        cluster = replace(node, devices=devices, devices_per_node=devices, disk_bytes=GIB)
        problem = replace(make_problem(self.model, **self.job), cluster=cluster, emulate=True)
        return make_run(problem, **vars(completed(problem, fields)))


def _layouts(models, layouts):
    for name, model in models.items():
        for devices, layout in layouts:
            if "ep" in layout and not model.experts:
                continue
            for precision, tolerance in LOSS_TOLERANCES.items():
                fields = {"precision": precision, **layout}
                yield Case(name, model, fields, tolerance, devices, {"adam_eps": 1e-3})


def _formats():
    choices = [
        *({"precision": "fp8", "scaling": scaling} for scaling in FP8_SCALINGS),
        *({"precision": name} for name in ("fp16", "mxfp8", "mxfp4", "nvfp4")),
        {"precision": "bf16", "master_weights": False},
        {"precision": "bf16", "optimizer": "adamw8bit"},
    ]
    for name, model in ALIGNED_MODELS.items():
        for layout in ({}, {"recompute": "selective"}, {"compile": True}, {"tp": 2}):
            for choice in choices:
                tolerance = 0.15 if "fp4" in choice["precision"] else 0.03
                fields, devices = choice | layout, layout.get("tp", 1)
                yield Case(f"aligned {name}", model, fields, tolerance, devices, PARITY_JOB)


def _memory_strategies():
    job = {**PARITY_JOB, "grad_clip": None}
    for strategy in (*LOSSLESS.values(), {"optimizer": "muon"}, {"optimizer": "galore"}):
        for devices in (1, 2):
            for precision, tolerance in LOSS_TOLERANCES.items():
                if "optimizer" in strategy:
                    tolerance = LOSS_TOLERANCES["bf16"]  # Muon iterates in BF16
                fields = {"precision": precision, "micro_batch": 8 // devices, **strategy}
                yield Case("mistral", GPU_MODELS["mistral"], fields, tolerance, devices, job)


def _fine_tuning():
    for adapter in ("none", "lora", "qlora", "dora"):
        for packing in (False, True):
            job = {
                **PARITY_JOB,
                "adapter": adapter,
                "lengths": Lengths.assumed(7, 16),
                "packing": packing,
            }
            name = f"mistral adapter={adapter} packing={packing}"
            yield Case(
                name, GPU_MODELS["mistral"], {"precision": "bf16"}, LOSS_TOLERANCES["bf16"], 1, job
            )


def _attention_kernels():
    job = {"adam_eps": 1e-3, "seq_len": 200}
    packed = {**job, "lengths": Lengths.assumed(40, 200), "packing": True}
    for kernel in NAMED_KERNELS:
        fields = {"precision": "bf16", "attention_kernel": kernel}
        tolerance = LOSS_TOLERANCES["bf16"]
        for name, model in ATTENTION_MODELS.items():
            if kernel == "flex" or not model.attention_sinks:
                yield Case(name, model, fields, tolerance, job=job)
        for layout in ({"recompute": "selective"}, {"compile": True}):
            yield Case("grouped", GROUPED, fields | layout, tolerance, job=job)
        if kernel != "cudnn":
            yield Case("packed", GROUPED, fields, tolerance, job=packed)


DENSE_LAYOUTS = [
    (1, {"recompute": "selective"}),
    (1, {"recompute": "full", "zero": 3}),
    *((2, {"zero": zero}) for zero in range(4)),
    (2, {"tp": 2}),
    (2, {"tp": 2, "sequence_parallel": True}),
]
OTHER_LAYOUTS = [
    (1, {"recompute": "selective"}),
    (1, {"compile": True}),
    (2, {"ep": 2, "zero": 3}),
    (2, {"cp": 2}),
    (2, {"pp": 2}),
    (2, {"pp": 2, "vpp": 2, "pp_schedule": "zero_bubble"}),
    (2, {"tp": 2, "sequence_parallel": True, "tp_overlap": True, "compile": True}),
]
CASES = [
    *_layouts(MODELS, DENSE_LAYOUTS),
    *_layouts(GPU_MODELS, OTHER_LAYOUTS),
    *_formats(),
    *_memory_strategies(),
    *_fine_tuning(),
    *_attention_kernels(),
]
# These two are for the test of the memory limit.
LARGE = Case(
    "qwen", MODELS["qwen"], {"micro_batch": 8, "precision": "bf16"}, 0, job={"seq_len": 8192}
)
SMALL = Case("qwen", MODELS["qwen"], {"micro_batch": 1, "precision": "fp32"}, 0)
