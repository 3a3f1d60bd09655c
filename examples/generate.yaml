# python examples/make_data.py
# python examples/generate.py predict --config examples/generate.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  logger: false
  callbacks:
    - class_path: lightning_shards.PredictionWriter
      init_args:
        path: sample_data/completions.jsonl
model:
  name: distilbert/distilgpt2 # Or a folder.
data:
  predict: sample_data/prompts.jsonl
  batch_size: 8
  batching:
    class_path: lightning_shards.Pad # It pads prompts on the left.
return_predictions: false
