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
  name: HuggingFaceTB/SmolLM2-135M-Instruct # Or a folder.
data:
  train: sample_data/answers.jsonl
  val: 0.1
  predict: sample_data/questions.jsonl
  batch_size: 2 # Packs.
  eval_batch_size: 16 # Samples.
  batching:
    train:
      class_path: lightning_shards.Packing
      init_args: {length: 64}
    val:
      class_path: lightning_shards.Pad
    predict:
      class_path: lightning_shards.Pad
