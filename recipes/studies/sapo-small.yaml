# sapo.yaml for two CPU cores. Four minibatches move the ratio, so that clip and gate both act.
base:
  extends: base.yaml
  algorithm: {reduction: token_mean}
  train: {steps: 16, minibatches: 4, max_staleness: 0}
  eval: {every: 4}
arms:
  grpo: {algorithm: {name: grpo}}
  sapo 1.0/1.05: {algorithm: {name: sapo, tau_pos: 1.0, tau_neg: 1.05}}
  sapo 1.0/1.0: {algorithm: {name: sapo, tau_pos: 1.0, tau_neg: 1.0}}
seeds: [0, 1, 2]
