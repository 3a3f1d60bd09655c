"""Hugging Face models with random weights, which are large enough for a leak between documents to show."""

from itertools import pairwise

import lightning as L
import torch


def tiny_model(kind, attention):
    from transformers import AutoConfig, AutoModelForCausalLM

    shared = {"vocab_size": 50, "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
    if kind == "gpt2":
        config = AutoConfig.for_model(kind, n_positions=64, n_embd=16, n_layer=2, n_head=2, **shared)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        layers = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
        config = AutoConfig.for_model(kind, **sizes, **layers, num_key_value_heads=1, **shared)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


SMALL = {
    4: "num_hidden_layers n_layer n_layers num_layers depth decoder_layers encoder_layers num_blocks",
    32: "hidden_size n_embd d_model emb_dim embedding_size embedding_dim attention_hidden_size word_embed_proj_dim "
    "embed_dim out_hidden_size lru_width input_embedding_size output_embedding_size d_embed",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff dim_ff moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size",
    2: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads index_n_heads "
    "linear_num_heads eos_token_id",
    16: "head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim mamba_d_head mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts "
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size hidden_size_per_layer_input",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id o_groups",
    0: "pad_token_id num_kv_shared_layers",
    200: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()} | {
    "mamba_n_heads": 4,
    "mamba_num_heads": 4,
    "is_decoder": True,
}


ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
WITH_PICTURES = "qwen2_vl", "glm4v"
# What the sizes above do not settle.
FAMILIES = {
    "bailing_hybrid": {"n_group": 2},
    "blenderbot": {"max_position_embeddings": 256},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "glm4v_text": ROPE,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "qwen2_vl_text": ROPE,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config):
    """The arguments of a small configuration of the same family."""
    values, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    small = {name: size for name, size in SIZES.items() if name in values and not isinstance(values[name], list)}
    if "qk_rope_head_dim" in small:
        small.pop("head_dim", None)
    for name, value in values.items():
        if name in config.sub_configs and value:
            small[name] = shrunk(getattr(config, name)) | {"model_type": value.get("model_type")}
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            kinds = [one for place, one in enumerate(value) if one not in value[:place]]
            small[name] = (kinds[:1] * 4 + kinds)[-4:]
    return small | FAMILIES.get(config.model_type, {})


def small_model(family, **options):
    """Of any causal family, with the weights that training from scratch starts from."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    kind = AutoModelForImageTextToText if family in WITH_PICTURES else AutoModelForCausalLM
    config = AutoConfig.for_model(family, **shrunk(AutoConfig.for_model(family)) | options)
    with torch.device("meta"):
        assert sum(weight.numel() for weight in kind.from_config(config).parameters()) < 3e7, "too large"
    torch.manual_seed(0)
    return kind.from_config(config, dtype=torch.float32).eval()


WORD_CHAT = "{% for m in messages %}{{ m.content }} {{ '<end> ' if m.role == 'assistant' }}{% endfor %}"


def word_tokenizer(words):
    """Token 0 is the end of a text, and any word that is not among these."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = {word: number for number, word in enumerate(["<end>", *sorted(words)])}
    splitter = Tokenizer(models.WordLevel(numbers, "<end>"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>")


class ComparesLogits(L.LightningModule):
    """Notes how far each document's logits are from its own alone. Token 0 is padding."""

    def __init__(self, models):
        super().__init__()
        self.weight, self.models = torch.nn.Parameter(torch.zeros(())), models
        self.errors, self.leaks, self.tokens = [], [0.0], 0

    def training_step(self, batch, batch_idx):
        tokens = batch["input_ids"].flatten()
        self.tokens += 0 if self.trainer.datamodule.batch_info(batch_idx).is_padding else int((tokens > 0).sum())
        starts = (batch["position_ids"].flatten() == 0).nonzero()[:, 0].tolist()
        for model in self.models:
            with torch.no_grad():
                packed = model(**batch).logits.flatten(0, 1)
                masked = model.forward(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits.flatten(0, 1)
                for start, stop in pairwise([*starts, len(tokens)]):
                    alone = model(tokens[None, start:stop]).logits[0]
                    self.errors.append((packed[start:stop] - alone).abs().max().item())
                    self.leaks.append((masked[start:stop] - alone).abs().max().item())
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
