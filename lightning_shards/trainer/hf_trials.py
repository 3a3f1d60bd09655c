"""Calls a Hugging Face model on a few made-up tokens, with the arguments of a real call, to see what it heeds.

The number of calls never depends on a result, since under FSDP each needs all ranks.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from ..base.generators import borrowed_generators
from ..batching.hf_packs import bounds_of

_LONGEST, _SHORTEST, _CHANGES, _TOKENS = 32, 6, 3, 64
# Smaller moves are rounding: in float32, in multiples of what other rows cause, and of a narrower type's last digit.
_LEAST_MOVE, _LEAST_SHIFT, _TIMES_THE_NOISE, _DIGITS_OF_A_SHIFT = 1e-5, 5e-3, 4, 16
_LEFT_OUT = "labels", "logits_to_keep", "num_logits_to_keep"


class NoTokenOutputs(Exception):
    """The model answers for a row as a whole. The one within it can be tried."""


def tokens_in(arguments: Mapping[str, Any]) -> Tensor | None:
    tokens = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if tokens is None else tokens


class Trial:
    def __init__(self, model: Any, arguments: Mapping[str, Any]) -> None:
        self._model, self._arguments = model, arguments
        real = tokens_in(arguments)
        assert real is not None
        self._real, self._width = real, min(max(real.shape[1], _SHORTEST), _LONGEST)
        self._precision = torch.finfo(torch.float32).eps
        if model.training and model.is_gradient_checkpointing and torch.is_grad_enabled():
            # The model does so itself, but only in a call that has gradients.
            self._arguments = {**arguments, "use_cache": False}

    def fault_in_packs(self, rows: int) -> Literal["leak", "shift"] | None:
        """A leak if a row's last document moves when the one before it is changed. A shift if it differs alone.

        Experts and quantized layers round in a way that depends on the whole batch. So a move counts if it comes with
        each of several changes, and is far above that of a row when another row is changed.
        """
        first = self._width // 2 + 1
        positions = torch.cat([torch.arange(first), torch.arange(self._width - first)]).repeat(rows, 1)
        packs = self._changed(rows, -1, first)
        packed, *changed = (self._outputs(tokens, positions)[-1] for tokens in packs)
        before, *after = (self._outputs(tokens, None) for tokens in self._changed(2, 0, first))
        alone = self._outputs(packs[0][-1:, first:], None)[0]
        noise = _TIMES_THE_NOISE * max(_moves(before[1], one[1], before[0] - one[0]).max().item() for one in after)
        move = min(_moves(packed[first:], one[first:], packed - one).max().item() for one in changed)
        # Experts may show no noise by luck. Other layers that show none are exact.
        has_experts = any("expert" in name for name, _ in self._model.named_parameters())
        if move > max(noise, self._precision * has_experts, _LEAST_MOVE):
            return "leak"
        return "shift" if self._is_shifted(packed[first:], alone, packed - changed[0], noise) else None

    def _is_shifted(self, one: Tensor, other: Tensor, unit: Tensor, noise: float) -> bool:
        """In another place of a row, all sums round differently."""
        return bool(_moves(one, other, unit).median() > max(noise, _DIGITS_OF_A_SHIFT * self._precision, _LEAST_SHIFT))

    def _changed(self, rows: int, row: int, count: int) -> list[Tensor]:
        """Some tokens, and copies with others at the start of a row."""
        drawn = torch.randint(_TOKENS, (_CHANGES + 1, rows, self._width), generator=torch.Generator().manual_seed(0))
        copies = drawn[:1].repeat(_CHANGES + 1, 1, 1)
        copies[:, row, :count] = drawn[:, row, :count]
        return list(copies)

    def _outputs(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        """Without `positions`, each row is one document."""
        device = self._real.device
        arguments = self._arguments_for(tokens, positions)
        with _leaving_no_trace(self._model, device):
            result = self._model(**{k: v.to(device) if isinstance(v, Tensor) else v for k, v in arguments.items()})
        values = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else [result]
        for value in values:
            if isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == tokens.shape:
                self._precision = max(_precision_of(self._model, device), torch.finfo(value.dtype).eps)
                return value.flatten(2).float().nan_to_num(0, 0, 0)
        raise NoTokenOutputs

    def _arguments_for(self, tokens: Tensor, positions: Tensor | None) -> dict[str, Any]:
        real, (rows, width) = self._real, tokens.shape
        made: dict[str, Any] = {"attention_mask": torch.ones_like(tokens)}
        if real.is_floating_point():
            table = torch.randn(_TOKENS, real.shape[-1], generator=torch.Generator().manual_seed(0))
            made["inputs_embeds"] = (table[tokens].to(real.device) * real.detach().float().std()).to(real.dtype)
        else:
            # Special tokens lie at either end of a vocabulary.
            size = getattr(self._model.config.get_text_config(), "vocab_size", None) or _TOKENS
            made["input_ids"] = size // 4 + tokens % max(size // 2, 2)
        if positions is not None:
            made |= bounds_of(positions) | {"seq_idx": (positions == 0).cumsum(1).int() - 1}
            if (given := self._arguments.get("position_ids")) is not None:
                made["position_ids"] = positions + int(given.min())
        arguments = {}
        for name, value in self._arguments.items():
            if value is None or name in _LEFT_OUT or (positions is None and name.startswith("max_length_")):
                continue
            if name in made:
                is_stacked = name == "position_ids" and value.ndim == 3
                arguments[name] = made[name].expand(len(value), -1, -1) if is_stacked else made[name]
            elif not isinstance(value, Tensor):
                arguments[name] = copy.deepcopy(value) if name == "past_key_values" else value
            elif value.shape[:2] == real.shape[:2] and name not in ("position_ids", "seq_idx"):
                arguments[name] = value.new_zeros(rows, width, *value.shape[2:])
        return arguments


def _moves(one: Tensor, other: Tensor, unit: Tensor) -> Tensor:
    """Of each token, as a share of the most in `unit`, which is what replacing tokens does to them."""
    return ((one - other).norm(dim=-1) / unit.norm(dim=-1).max()).nan_to_num(0)


def _precision_of(model: Any, device: torch.device) -> float:
    types = [parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()]
    if torch.is_autocast_enabled(device.type):
        types.append(torch.get_autocast_dtype(device.type))
    return max((torch.finfo(one).eps for one in types if one.itemsize > 1), default=0.0)


@contextmanager
def _leaving_no_trace(model: Any, device: torch.device) -> Iterator[None]:
    """Every call gets the same random draws. Whole models stay in their mode, by which they choose to use a cache."""
    layers = [module for module in model.modules() if module.training and not hasattr(module, "can_generate")]
    generators = torch.random.fork_rng([device] * (device.type != "cpu"), device.type != "cpu", device_type=device.type)
    try:
        for layer in layers:
            layer.training = False
        with borrowed_generators(), generators, torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for layer in layers:
            layer.training = True
        # It holds copies of the weights that no gradient would flow through.
        torch.clear_autocast_cache()
