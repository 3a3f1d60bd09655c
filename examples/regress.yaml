# python examples/make_data.py
# python examples/regress.py fit --config examples/regress.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
data:
  train:
    class_path: lightning_shards.Arrays
    init_args: {paths: sample_data/points-train.npz}
  val:
    class_path: lightning_shards.Arrays
    init_args: {paths: sample_data/points-val.npz}
