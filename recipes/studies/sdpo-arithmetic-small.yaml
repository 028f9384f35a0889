# sdpo-arithmetic.yaml for two CPU cores: short sums, scored by the last result that is stated.
base:
  extends: base.yaml
  data:
    - reasoning_gym: basic_arithmetic
      size: 1000
      options: {max_terms: 2, max_digits: 2, operators: ["+", "-"],
                allow_parentheses: false, allow_negation: false}
  prompt: {template: "{metadata.expression} ="}
  reward: {use: regex, pattern: '(?:=|is|equals) (-?\d+)'}
  sampling: {max_tokens: 16}
  train: {steps: 18}
  eval: {data: null, holdout: 128, every: 9}
arms:
  grpo: {algorithm: grpo}
  sdpo hybrid: {algorithm: {name: sdpo, form: hybrid}}
  sdpo paper: {algorithm: {name: sdpo, form: paper}}
seeds: [0, 1, 2]
