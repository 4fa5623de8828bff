output_dir: run
actor: {path: model}
tokenizer: {chat_template: t.jinja}
data: {train: prompts.jsonl}
rewards: [{type: length, target: 2}]
rollout: {prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 12}
optimizer: {lr: 0.02, eps: 0.01}
train: {steps: 2, batch_size: 2, keep_checkpoints: 1}
logging: {loggers: [], samples_per_step: 0}
stages:
  - {name: sft, method: sft, data: {train: replies.jsonl}}
  - {name: reward, method: reward_model, data: {train: pairs.jsonl}}
  - {name: select, method: rejection_sampling}
  - name: grpo
    data: {holdout: 0.2}
    rewards: [{type: model, path: "stage:reward"}]
    train: {eval_every: 2, best: {metric: eval/mean, as_final: true}}
