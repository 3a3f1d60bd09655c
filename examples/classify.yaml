# python examples/make_data.py
# python examples/classify.py fit --config examples/classify.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
  logger: false
  enable_checkpointing: false
data:
  train: sample_data/topics-train.csv  # or Banking77's train.csv
  val: 0.1
