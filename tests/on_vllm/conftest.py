"""The official vLLM on a CPU. `make test-vllm` runs these, in an environment of their own."""

import json
import os

ARGUMENTS = {
    "worker_cls": "tests.on_vllm.cpu_worker.Worker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "block_size": 32,
    "kv_cache_memory_bytes": 2**25,
}
os.environ |= {
    "MILLRACE_VLLM_ARGS": json.dumps(ARGUMENTS),
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
