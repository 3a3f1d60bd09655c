# From the project's root: python examples/byte_model.py fit --config examples/byte_model.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
data:
  train:
    class_path: lightning_shards.TextLines
    init_args:
      paths: lightning_shards/**/*.py # This project's own source. Put your files here.
  batch_size: 64
