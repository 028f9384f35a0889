# What the recipes in this folder share. Each shows one way to bring your own data or reward.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: {system: Answer briefly.}
sampling: {group_size: 8, max_tokens: 16}
train: {steps: 10, learning_rate: 3e-5}
