"""This reference trains the same job in transformers' Llama, which shares no code with ours."""

import gc
import statistics
import time

import torch

from autotune.schema.run import Run
from autotune.trainers.device import DTYPES, claim_device, synchronize
from autotune.trainers.internals.caches import release_cached_gpu_memory
from gpu_check.records import Result


def train_with_transformers(run: Run) -> Result:
    """Return the run's step time in transformers, and on a GPU its peak memory."""
    device = claim_device(run.problem.cluster.platform, 0)
    if device.type == "cpu":
        return Result(status="ok", step_time_s=_median_step_s(run, device))
    release_cached_gpu_memory()
    torch.cuda.reset_peak_memory_stats(device)
    step_time_s = _median_step_s(run, device)
    peak_bytes = torch.cuda.max_memory_reserved(device)
    gc.collect()
    release_cached_gpu_memory()
    return Result(status="ok", step_time_s=step_time_s, peak_bytes=peak_bytes)


def _median_step_s(run: Run, device: torch.device) -> float:
    """Train as the Hugging Face Trainer does: fp32 weights under autocast, and fused AdamW."""
    problem, recipe = run.problem, run.recipe
    with device:
        model = _llama(run)
    shape = (recipe.micro_batch, problem.job.seq_len)
    tokens_BS = torch.randint(problem.model.vocab, shape, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=problem.job.learning_rate, fused=True)
    scaler = torch.GradScaler(device.type, enabled=recipe.precision == "fp16")
    is_mixed = recipe.precision != "fp32"
    times_s = []
    for _ in range(run.steps):
        synchronize(device)
        start_s = time.perf_counter()
        for _ in range(problem.accumulation_steps(recipe)):
            with torch.autocast(device.type, DTYPES[recipe.precision], enabled=is_mixed):
                loss = model(tokens_BS, labels=tokens_BS).loss
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        synchronize(device)
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[run.warmup_steps :])


def _llama(run: Run) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = run.problem.model
    config = LlamaConfig(
        vocab_size=model.vocab,
        hidden_size=model.hidden,
        intermediate_size=model.ffn_hidden,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        max_position_embeddings=run.problem.job.seq_len,
        tie_word_embeddings=model.tied_embeddings,
        use_cache=False,
    )
    return LlamaForCausalLM(config)
