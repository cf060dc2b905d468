"""distilgpt2 with LoRA adapters. Only they are trained and sent; the rest is kept once."""

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def build(repo="distilbert/distilgpt2", rank=8):
    adapters = LoraConfig(
        r=rank, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(repo), adapters)
