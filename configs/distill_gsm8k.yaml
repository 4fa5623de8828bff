# On-policy distillation of Qwen3-8B into Qwen3-1.7B on GSM8K's questions, for one 80 GB GPU. No label is trained on.
method: distill
output_dir: runs/distill_gsm8k
actor: {path: Qwen/Qwen3-1.7B, recompute: true}
teacher: {path: Qwen/Qwen3-8B}
tokenizer: {template_arguments: {enable_thinking: false}}
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  prompt_template: '{prompt} Reason step by step, and end with "####" followed by the number.'
  max_prompt_tokens: 512
eval_rewards:
  - type: gsm8k
rollout: {prompts_per_step: 128, max_new_tokens: 512}
optimizer: {lr: 1e-5, warmup_steps: 5}
train: {steps: 100, micro_batch_tokens: 8192, eval_every: 25, save_every: 50}
