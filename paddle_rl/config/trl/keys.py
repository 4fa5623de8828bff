"""The keys and defaults of TRL 1.20's scripts, with a few of earlier ones, Open R1 and the Alignment Handbook."""

import json
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from paddle_rl.config.translation import Dialect, Key, Lacking, Strategy, Words

Options = Annotated[
    dict[str, Any], BeforeValidator(lambda given: json.loads(given) if isinstance(given, str) else given)
]
Numbers = Annotated[list[float], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]
Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup", "cosine_with_min_lr"]


class Dataset(BaseModel, extra="forbid"):
    """One of a mixture. The second names are the Alignment Handbook's."""

    path: str = Field(validation_alias=AliasChoices("path", "id"))
    name: str | None = Field(None, validation_alias=AliasChoices("name", "config"))
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = Field(None, gt=0, le=1, validation_alias=AliasChoices("fraction", "weight"))


class Mixture(BaseModel, extra="forbid"):
    datasets: list[Dataset] = Field(min_length=1)
    test_split_size: float | None = None
    seed: int | None = None


COMMON = {
    "model_name_or_path": Key(str, "", "actor.path"),
    "model_revision": Key(str, None, "actor.revision"),
    "dtype": Key(Literal["auto", "float32", "bfloat16", "float16"], "float32"),
    "bf16": Key(bool, None, "dtype"),
    "fp16": Key(bool, False, "dtype"),
    "use_cpu": Key(bool, False, "device"),
    "gradient_checkpointing": Key(bool, True, "actor.recompute"),
    "use_peft": Key(bool, False, "actor.lora"),
    "lora_r": Key(int, 16, "actor.lora.rank"),
    "lora_alpha": Key(float, 32, "actor.lora.alpha"),
    "lora_dropout": Key(float, 0.05, "actor.lora.dropout"),
    "lora_target_modules": Key(Words, ["q_proj", "v_proj"], "actor.lora.target_modules"),
    "lora_modules_to_save": Key(Words, [], "actor.lora.modules_to_save"),
    "load_in_4bit": Key(bool, False, "actor.quantization"),
    "load_in_8bit": Key(bool, False, "actor.quantization"),
    "dataset_name": Key(str, "", "data.train"),
    "dataset_config": Key(str, None, "data.train.subset"),
    "dataset_train_split": Key(str, "train", "data.train.split"),
    "dataset_test_split": Key(str, "test", "data.eval.split"),
    "datasets": Key(list[Dataset], [], "data.train"),
    "dataset_mixture": Key(Mixture | None, None, "data.train"),
    "test_split_size": Key(float, None, "data.holdout"),
    "system_prompt": Key(str, None),
    "chat_template": Key(str, None),
    "output_dir": Key(str, "trainer_output"),
    "seed": Key(int, 42),
    "per_device_train_batch_size": Key(int, 8, "train.micro_batch_tokens"),
    "gradient_accumulation_steps": Key(int, 1, "rollout.prompts_per_step or train.batch_size"),
    "num_train_epochs": Key(float, 3.0, "train.epochs"),
    "max_steps": Key(int, -1, "train.steps"),
    "optim": Key(str, "adamw_torch", "optimizer.name"),
    "learning_rate": Key(float, None, "optimizer.lr"),
    "lr_scheduler_type": Key(Schedule, "linear", "optimizer.schedule"),
    "lr_scheduler_kwargs": Key(Options, {}, "optimizer.min_lr_ratio"),
    "warmup_steps": Key(float, 0),
    "warmup_ratio": Key(float, 0),
    "weight_decay": Key(float, 0.0),
    "adam_beta1": Key(float, 0.9, "optimizer.betas"),
    "adam_beta2": Key(float, 0.999, "optimizer.betas"),
    "adam_epsilon": Key(float, 1e-8, "optimizer.eps"),
    "max_grad_norm": Key(float, 1.0),
    "eval_strategy": Key(Strategy, "no", "data.eval"),
    "eval_steps": Key(float, None, "train.eval_every"),
    "save_strategy": Key(Strategy, "steps", "train.save_every"),
    "save_steps": Key(float, 500, "train.save_every"),
    "save_total_limit": Key(int, None, "train.keep_checkpoints"),
    "save_only_model": Key(bool, False, "train.save_optimizer"),
    "logging_steps": Key(float, 10, "logging.every"),
    "report_to": Key(Words, ["none"], "logging.loggers"),
    "run_name": Key(str, None, "logging.name"),
    "disable_tqdm": Key(bool, False, "logging.progress_bar"),
    "loss_type": Key(Words, None, "algorithm.aggregation or preference.loss"),
    "max_length": Key(int, 1024, "data.max_example_tokens"),
    "max_prompt_length": Key(int, None, "data.max_prompt_tokens"),
    "beta": Key(float, None, "algorithm.kl_coef or, for DPO, preference.beta"),
    "disable_dropout": Key(bool, None),
    "shuffle_dataset": Key(bool, True, "data.shuffle"),
}
GRPO = {
    "reward_funcs": Key(Words, [], "rewards"),
    "reward_weights": Key(Numbers, None, "rewards.N.weight"),
    "reward_model_name_or_path": Key(str, None, "rewards"),
    "dataset_prompt_column": Key(str, None, "data.prompt_key"),
    "num_generations": Key(int, 8, "rollout.samples_per_prompt"),
    "max_completion_length": Key(int, 512, "rollout.max_new_tokens"),
    "generation_batch_size": Key(int, None, "rollout.prompts_per_step"),
    "steps_per_generation": Key(int, None, "train.mini_batch_prompts"),
    "num_iterations": Key(int, 1, "train.epochs_per_rollout"),
    "temperature": Key(float, 1.0),
    "top_p": Key(float, 1.0),
    "top_k": Key(int, 0),
    "repetition_penalty": Key(float, 1.0),
    "chat_template_kwargs": Key(Options, {}, "tokenizer.template_arguments"),
    "epsilon": Key(float, 0.2, "algorithm.clip_low"),
    "epsilon_high": Key(float, None, "algorithm.clip_high"),
    "delta": Key(float, None, "algorithm.dual_clip"),
    "importance_sampling_level": Key(Literal["token", "sequence"], "token", "algorithm.loss"),
    "scale_rewards": Key(Literal["group", "batch", "none"] | bool, "group", "algorithm.estimator"),
    "multi_objective_aggregation": Key(
        Literal["sum_then_normalize", "normalize_then_sum"], "sum_then_normalize", "algorithm.estimator"
    ),
    "mask_truncated_completions": Key(bool, False, "algorithm.mask_truncated"),
    "use_bias_correction_kl": Key(bool, True, "algorithm.kl_ratio_weighted"),
    "entropy_coef": Key(float, 0.0),
}
SFT = {
    "dataset_text_field": Key(str, "text", "data.response_key"),
    "packing": Key(bool, False),
    "assistant_only_loss": Key(bool, False),
    "completion_only_loss": Key(bool, None),
    "chat_template_path": Key(str, None, "tokenizer.chat_template"),
    "eos_token": Key(str, None, "tokenizer.stop_tokens"),
}
DPO = {
    "loss_weights": Key(Numbers, None, "preference.likelihood_coef"),
    "rpo_alpha": Key(float, None, "preference.likelihood_coef"),
}

_PLAIN_LORA = "Adapters are plain LoRA on the projections."
LACKING = {
    **dict.fromkeys(("use_rslora", "use_dora"), Lacking(bool, False, _PLAIN_LORA)),
    "lora_target_parameters": Lacking(Words, None, "Name gate_proj, up_proj and down_proj to reach the experts."),
    "lora_task_type": Lacking(str, "CAUSAL_LM", _PLAIN_LORA),
    "bnb_4bit_quant_type": Lacking(str, "nf4", "Weights in 4 bits are nf4."),
    "resume_from_checkpoint": Lacking(str, None, "Name its model in model_name_or_path; our own runs resume unasked."),
    "load_best_model_at_end": Lacking(bool, False, "Set train.best.as_final=true."),
    "model_init_kwargs": Lacking(Options, {}, "Change the model's config.json."),
    "generation_kwargs": Lacking(Options, {}, "Sampling is set under 'rollout'."),
    "dataset_kwargs": Lacking(Options, {}, "Rows are always read as text."),
    "min_p": Lacking(float, 0, "There are top_p and top_k."),
    "truncation_mode": Lacking(str, "keep_start", "An example keeps its start."),
    "sync_ref_model": Lacking(bool, False, "A new stage takes a new reference."),
    "top_entropy_quantile": Lacking(float, 1.0, "Write the mask as your own algorithm.loss."),
    "use_adaptive_entropy": Lacking(bool, False, "algorithm.entropy_coef is constant."),
    "off_policy_mask_threshold": Lacking(float, None, "See algorithm.correction."),
    "f_divergence_type": Lacking(str, "reverse_kl", "See preference.loss."),
    "use_weighting": Lacking(bool, False, "See preference.loss."),
    "train_sampling_strategy": Lacking(str, "random", "See data.shuffle."),
    **dict.fromkeys(
        ("label_smoothing", "label_smoothing_factor", "neftune_noise_alpha", "router_aux_loss_coef"),
        Lacking(float, 0, "The loss has no such term."),
    ),
    "ld_alpha": Lacking(float, None, "The loss has no such term."),
    **dict.fromkeys(("optim_args", "optim_target_modules"), Lacking(Any, None, "See 'optimizer'.")),
    **dict.fromkeys(
        ("vllm_structured_outputs_regex", "vllm_guided_decoding_regex"), Lacking(str, None, "Use a reward.")
    ),
}

INERT = {
    "generation runs on our own engine, which is checked against the trainer (but see rollout.server)": (
        *("use_vllm", "vllm_*", "use_transformers_*", "transformers_continuous_batching_config"),
        *("cache_implementation", "ds3_gather_for_generation", "use_cache"),
    ),
    "kernels are chosen for the device, and log-probabilities are always float32": (
        *("attn_implementation", "use_liger_*", "liger_kernel_config", "torch_compile*", "tf32", "*_full_eval"),
        *("cast_lm_head_to_fp32", "use_bnb_nested_quant", "bnb_4bit_quant_storage", "full_determinism"),
    ),
    "batches are always packed and sized in tokens, and losses averaged over all ranks": (
        *("padding_free", "pad_to_multiple_of", "pad_token", "packing_strategy", "eval_packing", "length_column_name"),
        *("per_device_eval_batch_size", "auto_find_batch_size", "average_tokens_across_devices", "precompute_ref_*"),
    ),
    "the layout and offloading are set under 'parallel'": (
        *("fsdp*", "deepspeed", "ddp_*", "accelerator_config", "parallelism_config", "local_rank", "env"),
        *("activation_*", "gradient_checkpointing_kwargs", "torch_empty_cache_steps", "ignore_bias_buffers"),
    ),
    "rows are read in place, and ordered by 'seed'": (
        *("dataloader_*", "dataset_num_proc", "dataset_streaming", "streaming", "remove_unused_columns"),
        *("label_names", "data_seed", "ignore_data_skip"),
    ),
    "nothing is uploaded, and no code of a model's is run": ("push_to_hub*", "hub_*", "trust_remote_code"),
    "the same command continues a run, and overwrite=true starts it afresh": (
        *("overwrite_output_dir", "do_train", "do_predict", "save_on_each_node", "enable_jit_checkpoint"),
        "restore_callback_states_from_checkpoint",
    ),
    "every step's figures and some samples are always recorded": (
        *("log_*", "logging_*", "num_completions_to_print", "include_*", "skip_memory_metrics", "debug"),
        *("project", "trackio_*", "wandb_*"),
    ),
    "eval_strategy decides whether to evaluate, and 'evaluation' how": (
        *("do_eval", "eval_*", "num_generations_eval", "batch_eval_metrics", "prediction_loss_only"),
        *("metric_for_best_model", "greater_is_better"),
    ),
    "they belong to a loss or an option that is not in use": (
        *("sapo_*", "vespo_*", "entropy_coef_*", "entropy_target", "ref_model_mixup_alpha", "ref_model_sync_steps"),
        *("f_alpha_divergence_coef", "discopop_tau", "max_tool_calling_iterations"),
    ),
}
EARLIER_NAMES = {"torch_dtype": "dtype", "evaluation_strategy": "eval_strategy", "max_seq_length": "max_length"}

DIALECT = Dialect("TRL", "GRPO, SFT and DPO scripts", COMMON | GRPO | SFT | DPO, INERT, EARLIER_NAMES, LACKING)
