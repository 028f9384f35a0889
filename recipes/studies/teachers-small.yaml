# teachers.yaml for two CPU cores: naming the larger number, and naming the last word.
base:
  extends: base.yaml
  data:
    - &numbers {path: ../data/larger-train.jsonl, agent: numbers}
    - &words {path: ../data/last-word-train.jsonl, agent: words}
  agents: {words: {reward: ../rewards.py:only_word}}
  train: {steps: 20}
  eval:
    data: null
    every: 10
    sets:
      numbers: {data: {path: ../data/larger-test.jsonl, agent: numbers}}
      words: {data: {path: ../data/last-word-test.jsonl, agent: words}}
arms:
  numbers specialist: {data: *numbers}
  words specialist: {data: *words}
  two teachers:
    algorithm: mopd
    teachers: {numbers: "arm:numbers specialist", words: "arm:words specialist"}
  one teacher:
    algorithm: mopd
    teachers: {numbers: "arm:numbers specialist"}
  rl on the mix: {}
seeds: [0, 1, 2]
