# The text model of Qwen3.5-9B, trained in full on one node of eight 80 GB GPUs. Launch it as grpo_7b.
# Each running sequence holds 50 MiB of its delta nets' state, whatever its length.
# A checkpoint takes 107 GB. The export takes the vision weights from the starting model.
extends: grpo_gsm8k.yaml
output_dir: runs/qwen3_5_9b
actor: {path: Qwen/Qwen3.5-9B}
rollout: {prompts_per_step: 128, max_new_tokens: 4096, max_sequences: 128}  # it thinks before it answers
train: {mini_batch_prompts: 32, micro_batch_tokens: 8192}
parallel: {tensor: 2, sequence: true, sharding: 4, sharding_stage: 2}
