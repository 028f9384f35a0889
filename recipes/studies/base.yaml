# What the small studies share: the quickstart's model and batch, on a task that it does not
# master within a study's steps.
extends: ../quickstart.yaml
data: ../data/largest-train.jsonl
train: {steps: 20}
eval: {data: ../data/largest-test.jsonl, every: 5}
