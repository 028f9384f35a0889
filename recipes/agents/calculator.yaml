# A tool over several turns: each product needs the result of the one before.
model: Qwen/Qwen3-0.6B
data: products.jsonl
reward: math
agents: {default: {tools: [calculator.py:multiply], max_turns: 4}}
prompt: {template_args: {enable_thinking: false}}
sampling: {max_tokens: 128}
train: {steps: 30, learning_rate: 3e-6}
eval: {holdout: 32}
