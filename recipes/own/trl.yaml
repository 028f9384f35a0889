# A spreadsheet, a prompt template, and two rewards written for TRL in a weighted sum.
extends: base.yaml
data: {path: sums.csv, template: "What is {first} + {second}?"}
reward:
  - for_trl.py:correct
  - {use: for_trl.py:brief, weight: 0.1}
