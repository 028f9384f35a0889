# Distils a 360M teacher into a 135M student, on sums of two digits. There is no reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/addition-train.jsonl
algorithm: mopd
teachers: {general: HuggingFaceTB/SmolLM2-360M-Instruct}
prompt: {system: Answer briefly.}
sampling: {group_size: 4, max_tokens: 20}
train: {steps: 30, groups_per_step: 12, learning_rate: 4e-5, schedule: linear}
