# After `quickstart`: its result teaches the untrained model, with no reward. The rewards only measure.
extends: quickstart
method: distill
output_dir: runs/quickstart_distill
teacher: {path: runs/quickstart/final}
algorithm: null
rewards: []
scoring: null
eval_rewards:
  - {type: gsm8k, marker: "="}
rollout: {prompts_per_step: 16, samples_per_prompt: 1}
optimizer: {lr: 2e-5}
train: {steps: 8}
