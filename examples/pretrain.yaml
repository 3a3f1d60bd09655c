# python examples/make_data.py
# python examples/pretrain.py fit --config examples/pretrain.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
model:
  vocab_size: 50257
data:
  class_path: Text
  init_args:
    tokenizer: openai-community/gpt2 # Or a folder.
    length: 64
    train:
      class_path: lightning_shards.Mix
      init_args:
        parts:
          prose: sample_data/prose.jsonl
          stories: sample_data/stories.jsonl # Most are longer than a row.
        weights:
          prose: 0.7
          stories: 0.3
        by: tokens
    val: 0.1
    batch_size: 4 # Rows.
