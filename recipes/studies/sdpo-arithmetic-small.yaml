# sdpo-arithmetic.yaml for two CPU cores: short sums, whose last number counts as the answer.
base:
  extends: base.yaml
  data:
    - reasoning_gym: basic_arithmetic
      size: 1000
      options: {max_terms: 2, max_digits: 2, operators: ["+", "-"],
                allow_parentheses: false, allow_negation: false}
  prompt: {template: "{prompt} Answer with one short equation."}
  reward: {use: regex, pattern: '-?\d+'}
  sampling: {max_tokens: 16}
  train: {steps: 20}
  eval: {data: null, holdout: 128, every: 10}
arms:
  grpo: {algorithm: grpo}
  sdpo hybrid: {algorithm: {name: sdpo, form: hybrid}}
  sdpo paper: {algorithm: {name: sdpo, form: paper}}
seeds: [0, 1, 2]
