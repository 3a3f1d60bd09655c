# python examples/make_media.py
# python examples/video.py fit --config examples/video.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
data:
  train:
    class_path: lightning_shards.JsonLines
    init_args: {paths: sample_data/videos/annotations.json, field: clips}
  root: sample_data/videos
  size: 32
  batch_size: 4
  on_error: shrink
