# GRPO against SAPO on a mixture of experts, whose ratios are noisy. It needs several GPUs.
base:
  model: {path: Qwen/Qwen3-30B-A3B-Instruct-2507, freeze_router: true}
  data: {hub: open-r1/DAPO-Math-17k-Processed, config: en}
  prompt: {system: 'Reason step by step, and put the final answer in \boxed{}.'}
  reward: math
  algorithm: {reduction: token_mean}
  sampling: {group_size: 16, max_tokens: 4096}
  train: {steps: 200, groups_per_step: 32, minibatches: 4, max_staleness: 0}
  eval: {holdout: 256, every: 20}
arms:
  grpo: {algorithm: {name: grpo}}
  sapo 1.0/1.05: {algorithm: {name: sapo, tau_pos: 1.0, tau_neg: 1.05}}
  sapo 1.0/1.0: {algorithm: {name: sapo, tau_pos: 1.0, tau_neg: 1.0}}
seeds: [0, 1, 2]
