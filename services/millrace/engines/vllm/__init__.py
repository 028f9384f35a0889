"""The engine that runs vLLM. It needs the extra `millrace[vllm]`."""
