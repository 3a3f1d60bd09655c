# python examples/make_media.py
# python examples/images.py fit --config examples/images.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
model:
  classes: 3
data:
  images:
    class_path: lightning_shards.Images
    init_args: {size: 32, scale: [0.4, 1.0]}
  train:
    class_path: lightning_shards.Weighted
    init_args:
      source:
        class_path: lightning_shards.Files
        init_args: {paths: sample_data/images/train, label: folder}
      weights: balanced
  val:
    class_path: lightning_shards.Files
    init_args: {paths: sample_data/images/val, label: folder}
  batch_size: 8
  on_error: shrink
