# DPO with LoRA on UltraFeedback's pairs, for one GPU. The reference is the same weights without the adapter.
method: dpo
output_dir: runs/dpo_ultrafeedback
actor: {path: Qwen/Qwen2.5-1.5B-Instruct, recompute: true, lora: {rank: 32, alpha: 32}}
preference: {loss: dpo, beta: 0.05, likelihood_coef: 0.2}
data:
  train: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  eval: {path: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
optimizer: {lr: 1e-5, schedule: cosine, warmup_ratio: 0.1}
train: {batch_size: 64, micro_batch_tokens: 8192, eval_every: 100, save_every: 100}
