"""Continues prompts with a Hugging Face model on several ranks, and writes one file in the prompts' order.

pip install transformers
python examples/generate.py predict --config examples/generate.yaml
"""

import lightning as L
from lightning.pytorch.cli import LightningCLI
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_shards import ShardedDataModule


class Prompts(ShardedDataModule):
    def __init__(self, tokenizer: str, **options):
        super().__init__(**options)
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer)

    def transform(self, record, split):
        return {"prompt": record["prompt"], "input_ids": self.tokenizer(record["prompt"])["input_ids"]}


class Generator(L.LightningModule):
    def __init__(self, name: str, new_tokens: int = 12):
        super().__init__()
        self.model, self.new_tokens = AutoModelForCausalLM.from_pretrained(name), new_tokens

    def predict_step(self, batch, batch_idx):
        tokenizer, prompts = self.trainer.datamodule.tokenizer, batch["input_ids"]
        tokens = self.model.generate(
            prompts,
            attention_mask=batch["attention_mask"],
            max_new_tokens=self.new_tokens,
            pad_token_id=tokenizer.eos_token_id,
        )
        completions = tokenizer.batch_decode(tokens[:, prompts.shape[1] :], skip_special_tokens=True)
        return {"prompt": batch["prompt"], "completion": completions}


class Cli(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.name", "data.tokenizer")


if __name__ == "__main__":
    Cli(Generator, Prompts, save_config_callback=None)
