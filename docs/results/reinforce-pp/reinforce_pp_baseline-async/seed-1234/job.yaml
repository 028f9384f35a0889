name: reinforce_pp_baseline async
seed: 1234
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  trust_remote_code: false
  lora:
  freeze_router: false
  weights_dtype: bfloat16
  compute_dtype: auto
data:
- path:
  - ../data/largest-train.jsonl
  hub:
  config:
  split: train
  revision:
  reasoning_gym:
  size: 10000
  seed: 0
  options: {}
  agent:
  weight:
  columns: {}
  template:
prompt:
  system: Answer briefly.
  template:
  template_args: {}
reward:
- use: ../rewards.py:first_number
  name:
  weight: 1.0
include: []
requirements: []
secrets: []
agents: {}
algorithm:
  name: reinforce_pp_baseline
  estimator: reinforce_pp_baseline
  surrogate: clip
  clip_low: 0.2
  clip_high: 0.2
  dual_clip:
  anchor: proximal
  correction:
    kind: truncate
    low: 0.0
    high: 2.0
  kl:
    estimator: k2
    coef: 0.001
  reduction: seq_mean
  dynamic_sampling: false
  overlong:
  mask_truncated: false
teachers: {}
default_teacher:
strict: false
share_teachers: true
sampling:
  group_size: 8
  max_tokens: 12
  temperature: 1.0
  stop: []
train:
  steps: 40
  epochs:
  shuffle: true
  groups_per_step: 4
  minibatches: 2
  max_staleness: 1
  max_tries: 10
  learning_rate: 2e-05
  schedule: constant
  warmup_steps: 0
  min_learning_rate: 0.0
  betas:
  - 0.9
  - 0.999
  adam_eps: 1e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  pack_tokens:
  activation_checkpointing: auto
  compile: false
eval:
  data:
  - path:
    - ../data/largest-test.jsonl
    hub:
    config:
    split: train
    revision:
    reasoning_gym:
    size: 10000
    seed: 0
    options: {}
    agent:
    weight:
    columns: {}
    template:
  holdout:
  rows:
  samples: 1
  temperature: 1.0
  max_tokens:
  success_threshold: 1.0
  every: 20
  sets: {}
  keep_best: false
checkpoint:
  every: 50
  minutes: 15.0
  keep: 2
rollout:
  engine: auto
  tensor_parallel: 1
  max_samples: 256
  cache_gb:
  reward_concurrency: 256
  reward_timeout: 60.0
  reward_timeout_score:
  code_memory_gb: 4.0
keep_samples: few
