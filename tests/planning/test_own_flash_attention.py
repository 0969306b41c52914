"""Most fine-tuning commands name FlashAttention 2, which is the kernel of the fitted runs."""

from support.commands import in_process

COMMAND = "trl sft --dtype bfloat16 --max_length 8192 --attn_implementation flash_attention_2"


def test_its_plan_is_as_sure_as_any_and_offers_the_faster_kernel(here):
    words = f"plan model=llama3.2-1b cluster=h100 cluster.devices=1 -- {COMMAND}"
    text = " ".join(in_process(*words.split()).stdout.split())
    assert "fitted to has attn_implementation" not in text
    assert "set attn_implementation=flash_attention_3 (recipe.attention_kernel=flash3)" in text
