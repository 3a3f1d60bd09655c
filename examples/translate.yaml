# python examples/make_data.py
# python examples/translate.py fit --config examples/translate.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
  log_every_n_steps: 10
data:
  train:
    class_path: lightning_shards.Aligned
    init_args:
      parts:
        source: sample_data/numbers-train.en
        target: sample_data/numbers-train.de
  val:
    class_path: lightning_shards.Aligned
    init_args:
      parts:
        source: sample_data/numbers-val.en
        target: sample_data/numbers-val.de
  batch_size: 128 # At most.
  batching:
    class_path: lightning_shards.TokenBudget
    init_args:
      max_tokens: 4096 # Of both sides together.
