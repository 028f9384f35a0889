# Rows as NeMo Gym writes them. `agent_ref` sends each to its teacher; here the two share a model.
extends: base.yaml
data: nemo-gym.jsonl
algorithm: mopd
teachers:
  sums_agent: HuggingFaceTB/SmolLM2-360M-Instruct
  larger_agent: HuggingFaceTB/SmolLM2-360M-Instruct
reward: math  # reported, against each row's `expected_answer`
