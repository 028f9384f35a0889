name: sdpo hybrid
seed: 2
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
  reasoning_gym: basic_arithmetic
  size: 1000
  seed: 0
  options:
    max_terms: 2
    max_digits: 2
    operators:
    - +
    - '-'
    allow_parentheses: false
    allow_negation: false
  agent:
  weight:
  columns: {}
  template:
prompt:
  system: Answer briefly.
  template: '{metadata.expression} ='
  template_args: {}
reward:
- use: regex
  name:
  weight: 1.0
  pattern: (?:=|is|equals) (-?\d+)
include: []
requirements: []
secrets: []
agents: {}
algorithm:
  name: sdpo
  estimator: grpo
  eps: 1e-06
  surrogate: clip
  clip_low: 0.2
  clip_high: 0.2
  dual_clip:
  anchor: current
  correction:
    kind: truncate
    low: 0.0
    high: 2.0
  kl:
  reduction: seq_mean
  dynamic_sampling: false
  overlong:
  mask_truncated: false
  form: hybrid
  policy_weight: 1.0
  distill_weight: 1.0
  divergence: sampled
  alpha: 1.0
  is_clip: 2.0
  demonstration: best
  feedback: never
  success_threshold: 1.0
  strip_reasoning: true
  teacher: live
teachers: {}
default_teacher:
strict: false
share_teachers: true
sampling:
  group_size: 8
  max_tokens: 16
  temperature: 1.0
  stop: []
train:
  steps: 18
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
  holdout: 128
  rows:
  samples: 1
  temperature: 1.0
  max_tokens:
  success_threshold: 1.0
  every: 9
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
