"""Asynchronous post-training of language models with RL and on-policy distillation."""
