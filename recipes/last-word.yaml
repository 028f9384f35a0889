# A second task with the quickstart's settings: name the last word of a list, and no other.
extends: quickstart.yaml
data: data/last-word-train.jsonl
reward: rewards.py:only_word
train: {steps: 30}
eval: {data: data/last-word-test.jsonl}
