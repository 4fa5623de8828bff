"""The keys of verl's `ppo_trainer.yaml`, with their defaults as of January 2026."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from paddle_rl.config.translation import Dialect, Key, Lacking, Words

Files = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Estimator = Literal["gae", "grpo", "rloo", "remax", "reinforce_plus_plus", "reinforce_plus_plus_baseline"]
Kl = Literal["kl", "k1", "mse", "k2", "low_var_kl", "k3"]
Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]

MODEL, ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout", "ref"))
OVERLONG = "reward_model.reward_kwargs.overlong_buffer_cfg"
# Sections whose keys are the user's own.
FREE_FORM = ("data.apply_chat_template_kwargs", "custom_reward_function.reward_kwargs")


def _of_model(section: str, ours: str) -> dict[str, Key]:
    return {
        f"{section}.path": Key(str, "", f"{ours}.path"),
        f"{section}.enable_gradient_checkpointing": Key(bool, True, f"{ours}.recompute"),
        f"{section}.lora_rank": Key(int, 0, f"{ours}.lora.rank"),
        f"{section}.lora_alpha": Key(float, 16, f"{ours}.lora.alpha"),
        f"{section}.target_modules": Key(Words, ["all-linear"], f"{ours}.lora.target_modules"),
    }


def _of_optimizer(section: str, ours: str, lr: float) -> dict[str, Key]:
    return {
        f"{section}.optim.lr": Key(float, lr, f"{ours}.lr"),
        f"{section}.optim.weight_decay": Key(float, 0.01, f"{ours}.weight_decay"),
        f"{section}.optim.betas": Key(list[float], [0.9, 0.999], f"{ours}.betas"),
        f"{section}.optim.lr_warmup_steps": Key(int, -1, f"{ours}.warmup_steps"),
        f"{section}.optim.lr_warmup_steps_ratio": Key(float, 0.0, f"{ours}.warmup_ratio"),
        f"{section}.optim.lr_scheduler_type": Key(Literal["constant", "cosine"], "constant", f"{ours}.schedule"),
        f"{section}.optim.min_lr_ratio": Key(float, 0.0, f"{ours}.min_lr_ratio"),
        f"{section}.grad_clip": Key(float, 1.0, f"{ours}.max_grad_norm"),
    }


READ = {
    **_of_model(MODEL, "actor"),
    f"{MODEL}.lora_adapter_path": Key(str, None, "actor.lora.path"),
    f"{MODEL}.custom_chat_template": Key(str, None, "tokenizer.chat_template"),
    f"{MODEL}.tokenizer_path": Key(str, None, "tokenizer.path"),
    **_of_optimizer(ACTOR, "optimizer", 1e-6),
    f"{ACTOR}.ppo_mini_batch_size": Key(int, 256, "train.mini_batch_prompts"),
    f"{ACTOR}.ppo_epochs": Key(int, 1, "train.epochs_per_rollout"),
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": Key(int, None, "train.micro_batch_tokens"),
    f"{ACTOR}.use_dynamic_bsz": Key(bool, False, "train.micro_batch_tokens"),
    f"{ACTOR}.ppo_max_token_len_per_gpu": Key(int, 16384, "train.micro_batch_tokens"),
    f"{ACTOR}.policy_loss.loss_mode": Key(Literal["vanilla", "gspo", "cispo"], "vanilla", "algorithm.loss"),
    f"{ACTOR}.loss_agg_mode": Key(Aggregation, "token-mean", "algorithm.aggregation"),
    f"{ACTOR}.clip_ratio_low": Key(float, 0.2, "algorithm.clip_low"),
    f"{ACTOR}.clip_ratio_high": Key(float, 0.2, "algorithm.clip_high"),
    f"{ACTOR}.clip_ratio_c": Key(float, 3.0, "algorithm.dual_clip"),
    f"{ACTOR}.entropy_coeff": Key(float, 0.0, "algorithm.entropy_coef"),
    f"{ACTOR}.use_kl_loss": Key(bool, False, "algorithm.kl_in"),
    f"{ACTOR}.kl_loss_coef": Key(float, 0.001, "algorithm.kl_coef"),
    f"{ACTOR}.kl_loss_type": Key(Kl, "low_var_kl", "algorithm.kl_estimator"),
    f"{ACTOR}.fsdp_config.param_offload": Key(bool, False, "parallel.offload"),
    f"{ACTOR}.fsdp_config.optimizer_offload": Key(bool, False, "parallel.offload"),
    f"{REF}.fsdp_config.param_offload": Key(bool, False, "parallel.offload"),
    f"{ROLLOUT}.n": Key(int, 1, "rollout.samples_per_prompt"),
    f"{ROLLOUT}.temperature": Key(float, 1.0, "rollout.temperature"),
    f"{ROLLOUT}.top_p": Key(float, 1.0, "rollout.top_p"),
    f"{ROLLOUT}.top_k": Key(int, -1, "rollout.top_k"),
    f"{ROLLOUT}.max_num_seqs": Key(int, None, "rollout.max_sequences"),
    f"{ROLLOUT}.tensor_model_parallel_size": Key(int, 2, "parallel.rollout_tensor"),
    f"{ROLLOUT}.val_kwargs.do_sample": Key(bool, False, "evaluation.samples"),
    f"{ROLLOUT}.val_kwargs.n": Key(int, 1, "evaluation.samples"),
    f"{ROLLOUT}.val_kwargs.temperature": Key(float, 0.0, "evaluation.temperature"),
    f"{ROLLOUT}.val_kwargs.top_p": Key(float, 1.0, "evaluation.top_p"),
    f"{ROLLOUT}.val_kwargs.top_k": Key(int, -1),
    **_of_model("critic.model", "critic"),
    **_of_optimizer("critic", "critic.optimizer", 1e-5),
    "critic.cliprange_value": Key(float, 0.5, "algorithm.value_clip"),
    "algorithm.adv_estimator": Key(Estimator, "gae", "algorithm.name or algorithm.estimator"),
    "algorithm.norm_adv_by_std_in_grpo": Key(bool, True, "algorithm.estimator"),
    "algorithm.gamma": Key(float, 1.0),
    "algorithm.lam": Key(float, 1.0, "algorithm.gae_lambda"),
    "algorithm.use_kl_in_reward": Key(bool, False, "algorithm.kl_in"),
    "algorithm.kl_penalty": Key(Kl, "kl", "algorithm.kl_estimator"),
    "algorithm.kl_ctrl.kl_coef": Key(float, 0.001, "algorithm.kl_coef"),
    "data.train_files": Key(Files, [], "data.train"),
    "data.val_files": Key(Files, [], "data.eval"),
    "data.val_max_samples": Key(int, -1, "data.eval_limit"),
    "data.prompt_key": Key(str, "prompt"),
    "data.reward_fn_key": Key(str, "data_source", "rewards.N.only"),
    "data.train_batch_size": Key(int, 1024, "rollout.prompts_per_step"),
    "data.max_prompt_length": Key(int, 512, "data.max_prompt_tokens"),
    "data.max_response_length": Key(int, 512, "rollout.max_new_tokens"),
    "data.filter_overlong_prompts": Key(bool, False, "data.overlong"),
    "data.truncation": Key(Literal["error", "left", "right", "middle"], "error", "data.overlong"),
    "data.shuffle": Key(bool, True),
    "data.seed": Key(int, None, "seed"),
    "data.apply_chat_template_kwargs": Key(dict[str, Any], {}, "tokenizer.template_arguments"),
    "custom_reward_function.path": Key(str, None, "rewards"),
    "custom_reward_function.name": Key(str, "compute_score", "rewards"),
    "custom_reward_function.reward_kwargs": Key(dict[str, Any], {}, "rewards.N.arguments"),
    "reward_model.enable": Key(bool, False, "rewards"),
    "reward_model.model.path": Key(str, "", "rewards"),
    "reward_model.reward_manager": Key(Literal["naive", "prime", "dapo"], "naive"),
    f"{OVERLONG}.enable": Key(bool, False, "scoring.overlong_buffer"),
    f"{OVERLONG}.len": Key(int, None, "scoring.overlong_buffer"),
    f"{OVERLONG}.penalty_factor": Key(float, 1.0, "scoring.overlong_penalty"),
    "reward_model.reward_kwargs.max_resp_len": Key(int, None),
    "trainer.total_epochs": Key(float, 30, "train.epochs"),
    "trainer.total_training_steps": Key(int, None, "train.steps"),
    "trainer.critic_warmup": Key(int, 0, "critic.warmup_steps"),
    "trainer.save_freq": Key(int, -1, "train.save_every"),
    "trainer.test_freq": Key(int, -1, "train.eval_every"),
    "trainer.max_actor_ckpt_to_keep": Key(int, None, "train.keep_checkpoints"),
    "trainer.default_local_dir": Key(str, None, "output_dir"),
    "trainer.project_name": Key(str, "verl_examples", "logging.project"),
    "trainer.experiment_name": Key(str, "gsm8k", "logging.name"),
    "trainer.logger": Key(Words, ["console", "wandb"], "logging.loggers"),
}
EARLIER_NAMES = {
    **{f"{section}.optim.warmup_style": f"{section}.optim.lr_scheduler_type" for section in (ACTOR, "critic")},
    **{f"{section}.optim.clip_grad": f"{section}.grad_clip" for section in (ACTOR, "critic")},
}

_OWN_DATA = "Write the rows to a file first."
LACKING = {
    f"{ROLLOUT}.multi_turn.enable": Lacking(bool, False, "Give the tools as functions under 'agent'."),
    f"{ROLLOUT}.agent.default_agent_loop": Lacking(str, "single_turn_agent", "Give the loop as agent.program."),
    f"{ROLLOUT}.do_sample": Lacking(bool, True, "Training always samples."),
    f"{ROLLOUT}.ignore_eos": Lacking(bool, False, "Set rollout.min_new_tokens."),
    f"{ROLLOUT}.quantization": Lacking(str, None, "Samples come from the weights that are trained."),
    f"{MODEL}.exclude_modules": Lacking(Any, None, "Name the others in target_modules."),
    f"{ACTOR}.optim.optimizer": Lacking(str, "AdamW", "See optimizer.name."),
    f"{ACTOR}.loss_scale_factor": Lacking(int, None, "The divisor is rollout.max_new_tokens."),
    "algorithm.kl_ctrl.type": Lacking(str, "fixed", "Set algorithm.kl_target, which is for a response's summed KL."),
    "algorithm.use_pf_ppo": Lacking(bool, False, "See algorithm.keep."),
    "algorithm.filter_groups.enable": Lacking(bool, False, "Set algorithm.dynamic_sampling_rounds."),
    "algorithm.rollout_correction.rollout_is": Lacking(str, None, "See algorithm.correction and .importance_cap."),
    "algorithm.rollout_correction.rollout_rs": Lacking(str, None, "See algorithm.correction."),
    "algorithm.rollout_correction.bypass_mode": Lacking(bool, False, "See algorithm.correction."),
    "data.train_max_samples": Lacking(int, -1, "Take a slice, as with data.train.0.split='[:1000]'."),
    **dict.fromkeys(("data.custom_cls.path", "data.datagen.path"), Lacking(str, None, _OWN_DATA)),
    "data.sampler.class_path": Lacking(str, None, "See data.curriculum."),
    "reward_model.sandbox_fusion.url": Lacking(str, None, "Add a reward of type code, with that 'server'."),
    "trainer.val_only": Lacking(bool, False, "Use paddle-rl eval."),
    "trainer.resume_from_path": Lacking(str, None, "Merge that checkpoint into a model, and name it as the actor."),
}

INERT = {
    "the launcher sets the ranks, and 'parallel' the layout and offloading": (
        *("trainer.n_gpus_per_node", "trainer.nnodes", "trainer.device", "trainer.use_legacy_worker_impl", "ray_*"),
        *("*.fsdp_config.*", "*.megatron.*", "*.strategy", "*.ulysses_sequence_parallel_size", "*_parallel_size"),
        *("*.enable_activation_offload", "*.override_optimizer_config.*", "*.use_shm", "trainer.ray_*"),
        *("actor_rollout_ref.hybrid_engine", "actor_rollout_ref.nccl_timeout", "defaults", "hydra.*", "--config-*"),
    ),
    "batches are always packed, balanced and sized in tokens": (
        *("*micro_batch_size*", "*use_dynamic_bsz", "*max_token_len_per_gpu", "*.use_remove_padding"),
        *("trainer.balance_batch", "data.val_batch_size", f"{ACTOR}.use_prefix_grouper"),
    ),
    "generation runs on our own engine, which replays a mixture's routing": (
        *(f"{ROLLOUT}.{name}" for name in ("name", "mode", "dtype", "gpu_memory_utilization", "enforce_eager")),
        *(f"{ROLLOUT}.{name}" for name in ("free_cache_engine", "max_num_batched_tokens", "max_model_len", "enable_*")),
        *(f"{ROLLOUT}.{name}" for name in ("load_format", "layered_summon", "engine_kwargs.*", "checkpoint_engine.*")),
        *(f"{ROLLOUT}.{name}" for name in ("calculate_log_probs", "disable_log_stats", "cudagraph_capture_sizes")),
        *(
            f"{ROLLOUT}.{name}"
            for name in ("update_weights_bucket_megabytes", "multi_stage_wake_up", "agent.num_workers")
        ),
        "*.router_replay.*",
    ),
    "kernels are chosen for the device, and no code of a model's is run": (
        *("*.use_torch_compile", "*.use_liger", "*.use_fused_kernels", "*.fused_kernel_options.*", "*.tiled_mlp.*"),
        *("*.entropy_from_logits_with_chunking", "*.entropy_checkpointing", "*.calculate_entropy"),
        "*.trust_remote_code",
    ),
    "rows are read in place, and mini-batches are whole groups, shuffled": (
        *("data.dataloader_num_workers", "data.filter_overlong_prompts_workers", "data.return_*"),
        *("data.validation_shuffle", f"{ACTOR}.shuffle", "critic.shuffle", "*.data_loader_seed"),
    ),
    "the same command continues a run, from whole checkpoints": (
        *("trainer.resume_mode", "*.checkpoint.*", "trainer.default_hdfs_dir", "trainer.max_critic_ckpt_to_keep"),
        "trainer.del_local_ckpt_after_load",
    ),
    "evaluations before and after, samples and timings are always recorded": (
        *("trainer.val_before_train", "trainer.log_val_generations", "trainer.*_data_dir", "*profiler.*"),
        *(f"{OVERLONG}.log", f"{ROLLOUT}.prometheus.*", f"{ROLLOUT}.trace.*"),
    ),
    "rewards run beside generation, and a reward model as the actor does": (
        *("reward_model.use_reward_loop", "reward_model.num_workers", "reward_model.launch_reward_fn_async"),
        *("reward_model.rollout.*", "reward_model.enable_resource_pool", "reward_model.n*"),
    ),
    "they belong to an option that is not in use, or is set by others": (
        *(f"{ACTOR}.clip_ratio", f"{ROLLOUT}.multi_turn.*", "algorithm.pf_ppo.*", "algorithm.rollout_correction.*"),
        *(
            "algorithm.kl_ctrl.horizon",
            "algorithm.kl_ctrl.target_kl",
            "algorithm.filter_groups.*",
            "*.sandbox_fusion.*",
        ),
    ),
}

DIALECT = Dialect("verl", "PPO trainer", READ, INERT, EARLIER_NAMES, LACKING)
