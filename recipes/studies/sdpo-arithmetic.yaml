# GRPO against both forms of SDPO, on reasoning-gym's basic_arithmetic.
base:
  model: Qwen/Qwen3-1.7B
  data: {reasoning_gym: basic_arithmetic}
  prompt:
    system: Work it out, and then give the answer alone between <answer> and </answer>.
    template_args: {enable_thinking: false}
  sampling: {group_size: 8, max_tokens: 1024}
  train: {steps: 100, groups_per_step: 16}
  eval: {holdout: 256, every: 20}
arms:
  grpo: {algorithm: grpo}
  sdpo hybrid: {algorithm: {name: sdpo, form: hybrid}}
  sdpo paper: {algorithm: {name: sdpo, form: paper}}
seeds: [0, 1, 2]
