# python examples/make_data.py
# python examples/finetune.py fit --config examples/finetune.yaml
# python examples/finetune.py predict --config examples/finetune.yaml --ckpt_path sample_data/finetuned.ckpt
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 1
  log_every_n_steps: 5
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: sample_data, filename: finetuned, enable_version_counter: false}
    - class_path: lightning_shards.PredictionWriter
      init_args: {path: sample_data/answered.jsonl}
model:
  name: distilbert/distilgpt2 # Or a folder.
data:
  train: sample_data/answers.jsonl
  val: 0.1
  predict: sample_data/questions.jsonl
  batch_size: 2 # Packs.
  eval_batch_size: 64 # The most samples within a budget.
  batching:
    train:
      class_path: lightning_shards.Packing
      init_args: {length: 64, style: hf}
    val:
      class_path: lightning_shards.TokenBudget
      init_args: {max_tokens: 256}
    predict:
      class_path: lightning_shards.TokenBudget
      init_args: {max_tokens: 256, padding_side: left}
