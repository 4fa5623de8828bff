# Qwen3-30B-A3B, a mixture of experts, trained in full on two nodes of eight 80 GB GPUs. Launch it as grpo_32b.
# Each node holds all experts, 16 on a GPU, so tokens travel only within a node. Generation splits them over 4 GPUs.
# A checkpoint takes 366 GB. Two are kept, and a third exists while it is written.
extends: grpo_gsm8k.yaml
output_dir: runs/qwen3_30b_a3b
actor: {path: Qwen/Qwen3-30B-A3B}
rollout: {prompts_per_step: 128, max_new_tokens: 4096, max_sequences: 128}  # it thinks before it answers
train: {mini_batch_prompts: 32, micro_batch_tokens: 8192}
parallel: {sharding: 16, sharding_stage: 2, expert: 8, rollout_tensor: 4, offload: [frozen]}
