# A 7B model on one node of eight 80 GB GPUs. Each GPU generates with the weights that it trains, so nothing is copied.
#   python -m paddle.distributed.launch --devices 0,1,2,3,4,5,6,7 tools/run_rl.py configs/grpo_7b.yaml
# A checkpoint takes 91 GB. Two are kept, and a third exists while it is written.
extends: grpo_gsm8k.yaml
output_dir: runs/grpo_7b
actor: {path: Qwen/Qwen2.5-7B-Instruct}
rollout: {prompts_per_step: 256, max_new_tokens: 1024}
train: {mini_batch_prompts: 64, micro_batch_tokens: 16384}
parallel: {sharding: 8, sharding_stage: 2}
