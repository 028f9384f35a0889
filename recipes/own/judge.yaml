# A model grades each completion. Point `url` at any OpenAI-compatible server, and set JUDGE_KEY.
extends: base.yaml
data: ../data/addition-train.jsonl
secrets: [JUDGE_KEY]
reward:
  use: judge
  url: http://127.0.0.1:8001/v1
  model: judge
  criteria: The sum is right, and is stated in one sentence.
  secret: JUDGE_KEY
