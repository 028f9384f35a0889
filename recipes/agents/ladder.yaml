# A game with state, which a 135M model learns on a laptop.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: ladder.jsonl
agents: {default: {environment: ladder.py:Ladder, max_turns: 3}}
prompt: {system: Answer briefly.}
sampling: {group_size: 8, max_tokens: 12}
train: {steps: 20, groups_per_step: 8, learning_rate: 3e-5}
eval: {holdout: 128, every: 10}
