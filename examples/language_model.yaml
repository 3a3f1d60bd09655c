# python examples/make_data.py
# python examples/language_model.py fit --config examples/language_model.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_shards.DataMonitor
    - class_path: ModelCheckpoint # anneal.yaml goes on from this.
      init_args: {dirpath: sample_data, filename: phase_one, enable_version_counter: false}
model:
  length: &length 64
data:
  train:
    class_path: lightning_shards.Mix
    init_args:
      parts:
        prose: sample_data/prose.jsonl
        sums: sample_data/sums.txt
      weights:
        prose: 0.8
        sums: 0.2
  batch_size: 16 # Packs.
  batching:
    class_path: lightning_shards.Packing
    init_args:
      length: *length
      too_long: truncate
