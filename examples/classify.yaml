# python examples/make_data.py
# python examples/classify.py fit --config examples/classify.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: ., filename: classifier, enable_version_counter: false}
data:
  train: sample_data/topics-train.csv  # or Banking77's train.csv
  val: 0.1
