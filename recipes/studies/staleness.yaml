# What older samples cost in reward, and gain in time. Give rollout and the learner their own GPUs.
base:
  model: Qwen/Qwen3-1.7B
  data: {hub: open-r1/DAPO-Math-17k-Processed, config: en}
  prompt:
    system: Reason step by step, and put the final answer in \boxed{}.
    template_args: {enable_thinking: false}
  reward: math
  sampling: {group_size: 8, max_tokens: 4096}
  train: {steps: 200, groups_per_step: 32}
  eval: {holdout: 256, every: 20}
arms:
  staleness 0: {train: {max_staleness: 0}}
  staleness 1: {train: {max_staleness: 1}}
  staleness 4: {train: {max_staleness: 4}}
seeds: [0, 1, 2]
window: [146, 195] # the last steps of a stale run have nothing left to generate
