# GRPO against both forms of REINFORCE++, synchronously, and one of them asynchronously too.
base:
  model: Qwen/Qwen3-0.6B
  data: {hub: openai/gsm8k, config: main, columns: {prompt: question}}
  prompt: {system: 'Reason step by step, and put the final answer in \boxed{}.'}
  reward: math
  sampling: {group_size: 8, max_tokens: 2048}
  train: {steps: 40, groups_per_step: 4, minibatches: 2, max_staleness: 0}
  eval:
    data: {hub: openai/gsm8k, config: main, split: test, columns: {prompt: question}}
    rows: 256
    every: 10
arms:
  grpo: {algorithm: grpo}
  reinforce_pp: {algorithm: {name: reinforce_pp, kl_coef: 0.001}}
  reinforce_pp_baseline: {algorithm: {name: reinforce_pp_baseline, kl: {coef: 0.001}}}
  reinforce_pp_baseline async:
    algorithm: {name: reinforce_pp_baseline, kl: {coef: 0.001}}
    train: {max_staleness: 1}
seeds: [1234, 42, 7]
window: [5, 39]
