# Teaches a 135M model to name the larger of two numbers. A few minutes on a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/larger-train.jsonl
reward: rewards.py:first_number
prompt: {system: Answer briefly.}
sampling: {group_size: 8, max_tokens: 12}
train: {steps: 40, groups_per_step: 8, learning_rate: 3e-5}
eval: {data: data/larger-test.jsonl, every: 10}
