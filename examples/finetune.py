"""Fine-tunes a Hugging Face chat model on questions and answers, and then generates, from one DataModule.

pip install transformers
python examples/finetune.py fit --config examples/finetune.yaml
python examples/finetune.py predict --config examples/finetune.yaml --ckpt_path sample_data/finetuned.ckpt
"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_shards import ShardedDataModule, chat_sample


class Answers(ShardedDataModule):
    def __init__(self, tokenizer: str, **options):
        super().__init__(**options)
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer)

    def transform(self, record, split):
        question = [{"role": "user", "content": record["prompt"]}]
        if split == "predict":
            return self.tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True)
        return chat_sample(self.tokenizer, [*question, {"role": "assistant", "content": record["answer"]}])


class Finetuning(L.LightningModule):
    def __init__(self, name: str, learning_rate: float = 1e-4, new_tokens: int = 4):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()
        self.learning_rate, self.new_tokens = learning_rate, new_tokens

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss, prog_bar=True, sync_dist=True)

    def predict_step(self, batch, batch_idx):
        tokenizer, length = self.trainer.datamodule.tokenizer, batch["input_ids"].shape[1]
        tokens = self.model.generate(**batch, max_new_tokens=self.new_tokens, pad_token_id=tokenizer.eos_token_id)
        return {
            "answer": [text.strip() for text in tokenizer.batch_decode(tokens[:, length:], skip_special_tokens=True)]
        }

    def configure_optimizers(self):
        optimizer, steps = (
            torch.optim.AdamW(self.parameters(), self.learning_rate),
            self.trainer.estimated_stepping_batches,
        )
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), "interval": "step"}
        ]


class Cli(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.name", "data.tokenizer")


if __name__ == "__main__":
    Cli(Finetuning, Answers, save_config_callback=None)
