# ERNIE 4.5 21B-A3B, a mixture of experts, with LoRA on one 80 GB GPU. Every expert gets an adapter, and no router.
# The reference is the same weights without the adapters. With actor.quantization=nf4 it fits in 40 GB.
extends: grpo_gsm8k.yaml
output_dir: runs/ernie_21b_a3b_lora
actor:
  path: baidu/ERNIE-4.5-21B-A3B-PT
  lora: {rank: 16, alpha: 32}
rollout: {prompts_per_step: 32, max_new_tokens: 1024}
optimizer: {lr: 2e-5}
