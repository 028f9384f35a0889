# Parquet rows and a reward as verl has them. `data_source` is each row's agent.
extends: base.yaml
data: verl.parquet
reward: for_verl.py:compute_score
eval: {holdout: 16}
