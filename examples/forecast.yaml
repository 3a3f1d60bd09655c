# python examples/make_data.py
# python examples/forecast.py fit --config examples/forecast.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
model:
  past: 28
  future: 7
data:
  train:
    class_path: lightning_shards.Windows
    init_args:
      source:
        class_path: lightning_shards.Arrays
        init_args: {paths: sample_data/sales.npz}
      length: 35
      by: shop
  val: 0.1
  batch_size: 64
