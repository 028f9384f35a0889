# Trains a specialist for each of two tasks, and distils both into one student, routed by agent.
base:
  model: Qwen/Qwen3-1.7B
  data:
    - &maths {hub: openai/gsm8k, config: main, columns: {prompt: question}, agent: maths, weight: 1}
    - &puzzles {reasoning_gym: countdown, agent: puzzles, weight: 1}
  prompt:
    system: Work it out, and then give the answer alone between <answer> and </answer>.
    template_args: {enable_thinking: false}
  agents: {maths: {reward: math}, puzzles: {reward: reasoning_gym}}
  sampling: {group_size: 8, max_tokens: 1024}
  train: {steps: 200, groups_per_step: 32}
  eval:
    every: 20
    rows: 512
    sets:
      maths: {data: {<<: *maths, split: test, weight: null}}
      puzzles: {data: {<<: *puzzles, size: 512, seed: 1000000, weight: null}}
arms:
  maths specialist: {data: *maths}
  puzzles specialist: {data: *puzzles}
  two teachers:
    algorithm: mopd
    teachers: {maths: "arm:maths specialist", puzzles: "arm:puzzles specialist"}
  one teacher:
    algorithm: mopd
    teachers: {maths: "arm:maths specialist"}
  rl on the mix: {}
seeds: [0, 1, 2]
