# Long reasoning on two nodes of eight 80 GB GPUs: the last ten ranks generate while the others train.
# output_dir must be on a file system that both nodes mount. On each node, with its own NODE, 0 or 1:
#   python -m paddle.distributed.launch --nnodes 2 --rank NODE --master FIRST_NODE:8090 \
#     --devices 0,1,2,3,4,5,6,7 tools/run_rl.py configs/reasoning_7b.yaml
# The split is an estimate. Move ranks away from the side whose time/*_idle is large; the run resumes with any split.
output_dir: runs/reasoning_7b
algorithm: {name: dapo, dynamic_sampling_rounds: 2}
actor: {path: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B, recompute: true}
data:
  train: {path: DigitalLearningGmbH/MATH-lighteval, subset: default}
  eval: HuggingFaceH4/MATH-500
  prompt_template: '{prompt} Reason step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 1024
rewards: [{type: math}]
scoring: {overlong_buffer: 4096}
rollout:
  prompts_per_step: 64
  samples_per_prompt: 8
  max_new_tokens: 16384
  staleness: 1
  partial_tokens: 4096
  max_sequences: 128
  kv_cache_tokens: 800000
evaluation: {samples: 1, temperature: 0.6}
optimizer: {lr: 1e-6, warmup_steps: 10}
train: {steps: 300, mini_batch_prompts: 16, micro_batch_tokens: 17408, eval_every: 50, save_every: 10}
parallel: {rollout_ranks: 10, tensor: 2, sequence: true, sharding: 3, rollout_tensor: 1}
