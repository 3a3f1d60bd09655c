# Resumes language_model.yaml with a corpus that it did not have. The old parts go on from their places.
# python examples/language_model.py fit --config examples/language_model.yaml
# python examples/language_model.py fit --config examples/anneal.yaml
seed_everything: 0
ckpt_path: sample_data/phase_one.ckpt
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 5 # With the 3 of the first phase.
data:
  on_change: continue
  train:
    class_path: lightning_shards.Mix
    init_args:
      parts:
        prose: sample_data/prose.jsonl
        sums: sample_data/sums.txt
        stories: sample_data/stories.jsonl
      weights:
        prose: 0.3
        sums: 0.6
        stories: 0.1
  batch_size: 16
  batching:
    class_path: lightning_shards.Packing
    init_args:
      length: 64
      too_long: truncate
