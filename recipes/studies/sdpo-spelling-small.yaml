# sdpo-spelling.yaml for two CPU cores. The verifier gives part marks, but SDPO needs a whole
# success, so a few steps show what a job does without one.
base:
  extends: base.yaml
  data: [{reasoning_gym: spell_backward, size: 1000, options: {min_word_len: 5}}]
  reward: reasoning_gym
  train: {steps: 6}
  eval: {data: null, holdout: 64, every: null}
arms:
  grpo: {algorithm: grpo}
  sdpo hybrid: {algorithm: {name: sdpo, form: hybrid}}
  sdpo paper: {algorithm: {name: sdpo, form: paper}}
seeds: [0, 1, 2]
