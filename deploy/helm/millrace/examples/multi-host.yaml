# A 30B mixture of experts on 80 GB GPUs, for a job with rollout.tensor_parallel: 2.
learner:
  hosts: 2
  gpus: 6
  resources:
    requests: {cpu: 24, memory: 256Gi}
rollout:
  replicas: 2
  gpus: 2
  resources:
    requests: {cpu: 8, memory: 96Gi}
teacher: {replicas: 0}
storage: {accessMode: ReadWriteMany, size: 2Ti}
