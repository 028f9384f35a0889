# reinforce-pp.yaml for two CPU cores: the same batch, steps and seeds, on a smaller model and task.
base:
  extends: base.yaml
  train: {steps: 40, groups_per_step: 4, minibatches: 2, max_staleness: 0, learning_rate: 2e-5}
  eval: {every: 20}
arms:
  grpo: {algorithm: grpo}
  reinforce_pp: {algorithm: {name: reinforce_pp, kl_coef: 0.001}}
  reinforce_pp_baseline: {algorithm: {name: reinforce_pp_baseline, kl: {coef: 0.001}}}
  reinforce_pp_baseline async:
    algorithm: {name: reinforce_pp_baseline, kl: {coef: 0.001}}
    train: {max_staleness: 1}
seeds: [1234, 42, 7]
window: [5, 39]
