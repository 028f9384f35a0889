name: sdpo paper
seed: 0
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  trust_remote_code: false
  lora:
  freeze_router: false
  weights_dtype: bfloat16
  compute_dtype: auto
data:
- path: []
  hub:
  config:
  split: train
  revision:
  reasoning_gym: spell_backward
  size: 1000
  seed: 0
  options:
    min_word_len: 5
  agent:
  weight:
  columns: {}
  template:
prompt:
  system: Answer briefly.
  template:
  template_args: {}
reward:
- use: reasoning_gym
  name:
  weight: 1.0
include: []
requirements: []
secrets: []
agents: {}
algorithm:
  name: sdpo
  anchor: current
  correction:
    kind: truncate
    low: 0.0
    high: 2.0
  kl:
  reduction: token_mean
  dynamic_sampling: false
  mask_truncated: false
  form: paper
  policy_weight: 0.0
  distill_weight: 1.0
  divergence: topk
  top_k: 100
  tail: true
  alpha: 0.5
  is_clip: 2.0
  demonstration: first_other
  feedback: fallback
  success_threshold: 1.0
  strip_reasoning: true
  teacher: ema
  ema_rate: 0.05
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
  steps: 6
  epochs:
  shuffle: true
  groups_per_step: 8
  minibatches: 1
  max_staleness: 1
  max_tries: 10
  learning_rate: 3e-05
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
  holdout: 64
  rows:
  samples: 1
  temperature: 1.0
  max_tokens:
  success_threshold: 1.0
  every:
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
