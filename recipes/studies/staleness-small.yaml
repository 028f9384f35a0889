# staleness.yaml for two CPU cores. The services take turns there, so staleness saves no time.
base: {extends: base.yaml, train: {steps: 24}, eval: {every: 6}}
arms:
  staleness 0: {train: {max_staleness: 0}}
  staleness 1: {train: {max_staleness: 1}}
  staleness 4: {train: {max_staleness: 4}}
seeds: [0, 1, 2]
window: [11, 19] # the last steps of a stale run have nothing left to generate
