# The reward needs a package that Millrace does not install.
extends: base.yaml
data: {path: ../data/addition-train.jsonl, template: "{prompt} Answer in Roman numerals."}
reward: numerals.py:score
requirements: [roman>=4]
