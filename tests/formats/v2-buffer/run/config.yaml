method: rl
output_dir: run
overwrite: false
resume_from: null
seed: 42
device: auto
dtype: auto
algorithm:
  name: grpo
  estimator: group_normalized
  estimator_uses_critic: false
  gamma: 1.0
  gae_lambda: 0.95
  whiten_rewards: false
  whiten_advantages: false
  loss: clipped
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  dppo_delta: 0.2
  dppo_coef: 0.001
  correction: null
  importance_low: null
  importance_high: null
  importance_cap: null
  aggregation: token_mean
  policy_coef: 1.0
  entropy_coef: 0.0
  value_coef: 1.0
  value_clip: 0.2
  kl_coef: 0.0
  kl_in: loss
  kl_estimator: k3
  kl_max: null
  kl_ratio_weighted: false
  kl_target: null
  kl_horizon: 10000
  keep: all
  drop_zero_advantage: false
  mask_truncated: false
  dynamic_sampling_rounds: 0
  resample_below: null
  resample_rounds: 3
actor:
  revision: null
  recompute: false
  lora:
    rank: 2
    alpha: 32.0
    dropout: 0.0
    bias: none
    target_modules: all-linear
    modules_to_save: []
    path: null
  quantization: null
  frozen_layers: 0
  path: model
critic:
  revision: null
  recompute: false
  lora: null
  quantization: null
  frozen_layers: 0
  path: null
  shared: false
  warmup_steps: 0
  optimizer: null
reference:
  path: null
  adapter: false
  revision: null
  quantization: null
tokenizer:
  path: null
  revision: null
  chat_template: null
  template_arguments: {}
  special_tokens: []
  stop_tokens: []
data:
  train:
    rows:
    - prompt: Say 0
    - prompt: Say 1
    - prompt: Say 2
    - prompt: Say 3
    - prompt: Say 4
    - prompt: Say 5
  eval: null
  holdout: null
  eval_limit: null
  prompt_key: null
  label_key: null
  label_after: null
  response_key: null
  chosen_key: null
  rejected_key: null
  level_key: null
  ignore_columns: []
  prompt_template: null
  response_template: null
  system_prompt: null
  prefill: ''
  chat: null
  max_prompt_tokens: 1024
  max_example_tokens: 2048
  overlong: drop
  shuffle: true
  curriculum: null
agent: null
rewards:
- type: length
  name: null
  weight: 1.0
  correct_at: null
  only: {}
  target: 2
  unit: characters
eval_rewards: null
scoring:
  max_unscored: 0.1
  overlong_buffer: null
  overlong_penalty: 1.0
  missing_eos_penalty: 0.0
  clip: null
  normalize: false
rollout:
  prompts_per_step: 2
  samples_per_prompt: 2
  max_new_tokens: 6
  min_new_tokens: 0
  temperature: 1.0
  top_p: 1.0
  top_k: null
  repetition_penalty: 1.0
  stop: []
  keep_stop_string: true
  max_sequences: 256
  kv_cache_tokens: null
  staleness: 1
  partial_tokens: 4
  server: null
evaluation:
  samples: null
  pass_at: []
  temperature: null
  top_p: null
  max_new_tokens: null
selection:
  keep: 1
  min_reward: null
optimizer:
  name: adamw
  lr: 0.02
  betas:
  - 0.9
  - 0.999
  eps: 0.01
  weight_decay: 0.0
  max_grad_norm: 0.02
  schedule: constant
  warmup_steps: 0
  warmup_ratio: 0.0
  min_lr_ratio: 0.0
  decay_steps: null
train:
  steps: 2
  epochs: null
  batch_size: 32
  mini_batch_prompts: null
  epochs_per_rollout: 1
  micro_batch_tokens: 4096
  max_logprob_gap: null
  max_mean_logprob_gap: null
  eval_every: null
  save_every: 50
  keep_checkpoints: 2
  save_optimizer: true
  best: null
parallel:
  tensor: 1
  sequence: false
  pipeline: 1
  sharding: 1
  sharding_stage: 1
  rollout_tensor: null
  rollout_ranks: 0
  offload: []
  bucket_mb: 256.0
  stall_seconds: 1800.0
logging:
  loggers: []
  name: null
  project: null
  dir: null
  every: 1
  samples_per_step: 8
  progress_bar: true
