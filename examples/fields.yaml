# python examples/make_fields.py
# python examples/fields.py fit --config examples/fields.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
data:
  train:
    class_path: lightning_shards.Arrays
    init_args:
      paths: sample_data/fields.h5
      columns: [heat/before, heat/after]
  val: 0.1
  batch_size: 16
