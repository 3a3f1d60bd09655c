# python examples/make_data.py
# python examples/pretrain.py fit --config examples/pretrain_tokens.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 3
model:
  vocab_size: 256
data:
  class_path: lightning_shards.ShardedDataModule
  init_args:
    splits_from:
      class_path: lightning_shards.Tokens
      init_args:
        paths: sample_data/tokens # train.bin and val.bin
        length: 65
        overlap: 1 # A row's first token is no target, so it is the last of the row before.
        dtype: uint16 # Not for the files of Megatron, llm.c and numpy.save, which say it themselves.
    batch_size: 8
