# The policy may try code in the sandbox, and its last answer must pass the row's tests.
# Under SDPO a failed test is the feedback that it learns from. It needs bubblewrap.
model: Qwen/Qwen3-0.6B
data: coding.jsonl
reward: code
algorithm: {name: sdpo, feedback: always}
agents: {default: {tools: [python], max_turns: 3}}
prompt: {template_args: {enable_thinking: false}}
sampling: {max_tokens: 384}
train: {steps: 30, learning_rate: 3e-6}
