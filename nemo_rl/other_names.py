"""What TRL and verl call our settings, so that an error can answer their name with ours."""

_OURS = {
    "optim.lr": "learning_rate",
    "optim.schedule": "lr_scheduler_type warmup_style",
    "optim.warmup_steps": "lr_warmup_steps",
    "optim.warmup_ratio": "lr_warmup_steps_ratio",
    "optim.clip": "max_grad_norm grad_clip clip_grad",
    "optim.betas": "adam_beta1 adam_beta2",
    "optim.eps": "adam_epsilon",
    "model.path": "model_name_or_path model_name",
    "model.revision": "model_revision",
    "model.recompute": "gradient_checkpointing enable_gradient_checkpointing",
    "model.attention": "attn_implementation",
    "model.lora.rank": "use_peft peft_config lora_r lora_rank lora.r",
    "model.lora.alpha": "lora_alpha",
    "model.lora.targets": "lora_target_modules target_modules",
    "model.balancing_weight": "router_aux_loss_coef",
    "data.train": "dataset_name train_dataset train_files",
    "data.eval": "eval_dataset val_files",
    "data.max_length": "max_seq_length max_prompt_length",
    "data.num_proc": "dataset_num_proc",
    "data.columns.prompt": "prompt_key",
    "data.columns.text": "dataset_text_field",
    "batch.size": "batch_size train_batch_size generation_batch_size",
    "batch.max_tokens": "ppo_max_token_len_per_gpu",
    "algorithm.group_size": "num_generations rollout.n",
    "algorithm.kl_weight": "beta kl_coef kl_loss_coef",
    "algorithm.clip": "epsilon cliprange clip_ratio clip_ratio_low",
    "algorithm.clip_high": "epsilon_high clip_ratio_high",
    "algorithm.epochs": "num_iterations num_ppo_epochs ppo_epochs",
    "algorithm.minibatches": "steps_per_generation num_mini_batches ppo_mini_batch_size",
    "algorithm.mask_truncated": "mask_truncated_completions",
    "algorithm.gae_lambda": "lam",
    "algorithm.value_weight": "vf_coef",
    "algorithm.value_clip": "cliprange_value",
    "algorithm.entropy_weight": "entropy_coeff",
    "algorithm.importance_cap": "vllm_importance_sampling_cap rollout_is_threshold",
    "generation.max_new_tokens": "max_completion_length max_response_length response_length",
    "generation.max_cache_tokens": "vllm_gpu_memory_utilization gpu_memory_utilization",
    "rollout.environment": "environment_factory",
    "rollout.max_turns": "max_tool_calling_iterations max_assistant_turns",
    "reward.fn": "reward_funcs custom_reward_function.path custom_reward_function.name",
    "reward.model": "reward_model_name_or_path reward_model_path",
    "reward.weights": "reward_weights",
    "parallel.tensor": "tensor_model_parallel_size",
    "parallel.pipeline": "pipeline_model_parallel_size",
    "parallel.context": "context_parallel_size ulysses_sequence_parallel_size",
    "parallel.expert": "expert_model_parallel_size",
    "parallel.virtual_pipeline": "virtual_pipeline_model_parallel_size",
    "run.dir": "output_dir default_local_dir resume_from_checkpoint",
    "run.save_every": "save_steps save_freq",
    "run.eval_every": "eval_steps test_freq",
    "run.keep": "save_total_limit max_actor_ckpt_to_keep",
    "run.best": "metric_for_best_model",
    "trainer.max_epochs": "num_train_epochs total_epochs",
    "trainer.max_steps": "total_training_steps",
    "trainer.devices": "n_gpus_per_node",
    "trainer.num_nodes": "nnodes",
    "trainer.precision": "bf16 fp16",
    "logger": "report_to",
}
_EXPLAINED = {
    "There is no gradient accumulation setting: batch.size is the rows of a step over all ranks, and a step takes as "
    "many micro-batches of batch.max_tokens as it needs.": "gradient_accumulation_steps per_device_train_batch_size "
    "accumulate_grad_batches micro_batch_size_per_gpu ppo_micro_batch_size_per_gpu",
    "The loss follows the algorithm, as in algorithm=dapo, algorithm=gspo or algorithm=ipo.": "loss_type adv_estimator "
    "importance_sampling_level loss_agg_mode",
    "Rollouts always use the built-in sampler, so leave it out.": "use_vllm vllm_mode rollout.name",
    "Rows are always packed without padding, so leave it out.": "packing padding_free use_remove_padding",
    "Only completions and the assistant's turns are trained, so leave it out.": "assistant_only_loss "
    "completion_only_loss",
}


def answer(key: str, known: list[str]) -> str | None:
    """What to say of an unknown key that ends in one of their names. `known` lists the settings of this job."""

    def is_among(names: str) -> bool:
        return any(f".{key}".endswith(f".{name}") for name in names.split())

    for ours, names in _OURS.items():
        # An algorithm's keywords are checked apart from the other groups, which then are not known.
        if is_among(names) and (ours in known or not ours.startswith("algorithm.")):
            return f"Here that is {ours}."
    return next((text for text, names in _EXPLAINED.items() if is_among(names)), None)
