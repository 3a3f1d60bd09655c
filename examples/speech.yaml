# python examples/make_media.py
# python examples/speech.py fit --config examples/speech.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
data:
  train: sample_data/speech/manifest.jsonl
  root: sample_data/speech # Or a zip, or a URL.
  batching:
    class_path: lightning_shards.TokenBudget
    init_args: {max_tokens: 20.0} # Seconds, with the padding.
  batch_size: 256 # The most clips within that.
  collate_in_workers: true
