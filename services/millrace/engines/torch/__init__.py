"""The engine that runs any causal `transformers` model, on a CPU or CUDA."""
