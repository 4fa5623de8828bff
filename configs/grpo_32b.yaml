# A 32B model on four nodes of eight 80 GB GPUs. output_dir must be on a file system that all of them mount.
# On each node, with its own NODE from 0 to 3:
#   python -m paddle.distributed.launch --nnodes 4 --rank NODE --master FIRST_NODE:8090 \
#     --devices 0,1,2,3,4,5,6,7 tools/run_rl.py configs/grpo_32b.yaml
# A checkpoint takes 393 GB. Two are kept, and a third exists while it is written. Each node pins about 61 GiB of memory.
extends: grpo_gsm8k.yaml
output_dir: runs/grpo_32b
actor: {path: Qwen/Qwen2.5-32B-Instruct}
rollout: {prompts_per_step: 256, max_new_tokens: 2048}
train: {mini_batch_prompts: 64, micro_batch_tokens: 8192}
parallel: {tensor: 4, sequence: true, pipeline: 2, sharding: 4, rollout_tensor: 4, offload: [frozen]}
