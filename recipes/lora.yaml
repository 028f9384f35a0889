# The quickstart with a LoRA adapter in place of full fine-tuning.
extends: quickstart.yaml
model: {lora: {rank: 16}}
train: {steps: 30, learning_rate: 3e-4}
