# An 8B student on 80 GB GPUs. A job's teachers say `pool: math` or `pool: large`.
learner: {gpus: 4}
rollout:
  replicas: 2
  autoscaling: {enabled: true, maxReplicas: 6}
teacher: {replicas: 0}
teacherPools:
  math: {replicas: 2}
  large: # for a teacher with tensor_parallel: 4
    gpus: 4
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    resources:
      requests: {cpu: 8, memory: 128Gi}
