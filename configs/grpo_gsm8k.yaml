# GRPO on GSM8K, sized for one 40 GB GPU. `paddle-rl check` says what another device needs.
# A checkpoint takes 12 bytes a parameter, here 19 GB. Two are kept, and a third exists while it is written.
output_dir: runs/grpo_gsm8k
algorithm: {name: grpo, kl_coef: 0.001}
actor: {path: Qwen/Qwen2.5-1.5B-Instruct, recompute: true}
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  prompt_template: '{prompt} Reason step by step, and end with "####" followed by the number.'
  max_prompt_tokens: 512
rewards:
  - type: gsm8k
rollout: {prompts_per_step: 64, samples_per_prompt: 8, max_new_tokens: 512, max_sequences: null}  # as memory allows
optimizer: {lr: 1e-6, warmup_steps: 5}  # for bfloat16 with float32 master weights
train: {steps: 300, micro_batch_tokens: 8192, eval_every: 25, save_every: 50}
