"""One pipeline stage of the model, built on Megatron's `GPTModel`."""
