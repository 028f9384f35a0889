# Two generated tasks, mixed two to one. Each is scored by its own verifier.
extends: base.yaml
data:
  - {reasoning_gym: chain_sum, size: 500, agent: sums, weight: 2,
     options: {max_terms: 2, max_digits: 1}}
  - {reasoning_gym: count_bits, size: 500, agent: bits, options: {max_n: 15}}
prompt: {system: Answer with the number alone.}
eval: {holdout: 32, samples: 4}
