"""Compare the prior's gain from ZeRO++ over ZeRO-3 with the published one. Nothing is fitted.

DeepSpeed's blog (blogs/zeropp in its repository) reports, for qwZ, hpZ and qgZ together, 1.24-1.36x
with 400 Gb/s a node, and up to 2.2x with 100 Gb/s.

The set-up is recalled from that blog and the paper (arXiv 2306.10209), and was not checked against
them: 384 V100s in DGX-2 nodes of 16, GPT models of 18B to 138B, and 1k or 2k tokens a GPU. The
models' shapes, the sequence length, full recompute and a single micro-batch a step are assumed.

The last two columns look for the cause of a miss, and are no predictions. In one, the NICs have the
rate that another cluster of V100s reached. In the other, no traffic is hidden behind compute
either. The 49B and 91B shapes have matrices that 2 x 384 does not divide, whose gradients DeepSpeed
0.20 sends unquantised.
"""

from dataclasses import replace

from autotune.frameworks.legality import completed
from autotune.inputs.config.request import load_request
from autotune.priors.predict import predict
from autotune.schema.recipe import Choice

PUBLISHED = {400: "1.24-1.36x", 100: "up to 2.2x"}  # by the Gb/s of a node
SHAPES = {"18B": (40, 6144), "49B": (60, 8192), "91B": (72, 10240), "138B": (76, 12288)}
SEQ_LEN = 1024
DEVICES = 384
DEVICES_PER_NODE = 16
# In Oneflow-Inc/DLPerf, Megatron-LM all-reduces 1.07 GB with no overlap over 100 Gb/s a node. That
# adds 0.200 s to a step on 16 V100s and 0.219 s on 32: bus bandwidths of 10.0 and 9.4 GB/s.
MEASURED_SHARE_OF_LINE_RATE = 9.7 / 12.5


def step_times_s(
    size: str, sequences: int, gbps: int, *, measured_link: bool = False, overlaps: bool = True
) -> list[float]:
    """Return the predicted step of ZeRO-3, of ZeRO-3 with hpZ, and of all of ZeRO++."""
    layers, hidden = SHAPES[size]
    words = f"""
        framework=deepspeed model=gpt3-175b model.layers={layers} model.hidden={hidden}
        model.heads={hidden // 128} model.kv_heads={hidden // 128} model.ffn_hidden={4 * hidden}
        cluster=v100 cluster.devices={DEVICES} cluster.devices_per_node={DEVICES_PER_NODE}
        cluster.nic_gbps_per_node={gbps} job.seq_len={SEQ_LEN}
        job.global_batch={DEVICES * sequences}
    """
    if measured_link:
        words += f" cluster.nic_busbw_gb_per_s={MEASURED_SHARE_OF_LINE_RATE * gbps / 8}"
        words += " framework.network_factor=1"
    problem = load_request(words.split()).problem
    stated: dict[str, Choice] = {
        "zero": 3,
        "precision": "fp16",
        "recompute": "full",
        "micro_batch": sequences,
    }
    plain = completed(problem, stated | {"dp_overlap": overlaps}, checked=True)
    hpz = replace(plain, secondary_shard_group=DEVICES_PER_NODE)
    recipes = [plain, hpz, replace(hpz, collective_dtype="int8")]
    predicted = predict(problem, recipes)
    return [predicted[recipe].step_time_s for recipe in recipes]


def main() -> None:
    """Print a row for each network, model and batch."""
    print("| Gb/s | Model | Tokens | ZeRO-3 | hpZ | ZeRO++ | Published | Measured link | Serial |")
    print("|---|---|---|---|---|---|---|---|---|")
    for gbps, published in PUBLISHED.items():
        for size in SHAPES:
            for sequences in (1, 2):
                plain_s, hpz_s, zeropp_s = step_times_s(size, sequences, gbps)
                linked_s, serial_s = (
                    step_times_s(size, sequences, gbps, measured_link=True, overlaps=overlaps)
                    for overlaps in (True, False)
                )
                print(
                    f"| {gbps} | {size} | {sequences * SEQ_LEN} | {plain_s:.1f} s "
                    f"| {plain_s / hpz_s:.2f}x | {plain_s / zeropp_s:.2f}x | {published} "
                    f"| {linked_s[0] / linked_s[-1]:.2f}x | {serial_s[0] / serial_s[-1]:.2f}x |"
                )


if __name__ == "__main__":
    main()
