"""Fits `batching` to a LightningModule's Hugging Face models, and tries them in each split's first step."""

import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from ..base.errors import OptionError
from ..base.torch_internals import is_compiled
from ..batching.packing import Packing
from ..batching.pad import Pad
from ..batching.policy import Batching, Use
from ..batching.token_budget import TokenBudget
from ..spec.spec import Spec
from .hf_trials import NoTokenOutputs, Trial, tokens_in
from .internals.wrappers import Method, Wrappers

_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
_ACCEPT = 'If that is meant, or these tokens are no pack, pass Packing(..., style="segments").'

Check = Callable[[Any, dict[str, Any]], bool]
"""Gets a model and a call's arguments. True if it has tried the model."""


def fitted_to_use(batching: Any, split: str, trainer: Trainer | None) -> Any:
    """The models are only known after `configure_model`, which comes before the loaders are made."""
    if not isinstance(batching, Batching):
        return batching
    predicts = split == "predict"
    if trainer is None:
        return batching.used_as(Use(keeps_order=predicts))
    outermost, is_causal = _outermost(trainer), has_causal_model(trainer)
    pad_ids = tuple(dict.fromkeys(token for token in map(_pad_id, outermost) if token is not None))
    return batching.used_as(Use(pad_ids, is_causal, is_causal and predicts, predicts and _order_shows(trainer)))


def has_causal_model(trainer: Trainer) -> bool:
    return any(model.can_generate() and not model.config.is_encoder_decoder for model in _outermost(trainer))


def _outermost(trainer: Trainer) -> list[Any]:
    models = _text_models(trainer.lightning_module)
    return [model for model in models if not any(_holds(other, model) for other in models)]


def try_models_in_first_step(spec: Spec, trainer: Trainer, wrappers: Wrappers) -> None:
    """The hooks are gone after that step, so they slow no other, and are in no copy of the model.

    A step that generates from rows without padding shows nothing, so then the next is looked at too.
    """
    batching, module, step = spec.options.batching, trainer.lightning_module, _STEPS[spec.hooks.split]
    check: Check
    own_collate, undecided = spec.hooks.collate is not None, {step}
    if isinstance(batching, Packing) and batching.style != "segments":
        check = partial(_check_packs, batching.length, own_collate, spec.hooks.split == "predict")
    elif isinstance(batching, TokenBudget | Pad) and batching.padding_side is None and batching.use.is_causal:
        will_pad = spec.options.batch_size > 1 and not own_collate
        check = partial(_check_padding, batching.use.generates, will_pad, partial(undecided.add, step))
    else:
        return
    models = _text_models(module)

    def first_step(run_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not undecided:
            return run_step(*args, **kwargs)
        undecided.clear()
        with ExitStack() as stack:
            hook = torch.compiler.disable(partial(_before_call, check, [], []))
            for model in models:
                stack.enter_context(model.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
            # Compiled code would overlook the hooks, or be compiled once with them and once without.
            if any(is_compiled(one, step) and _text_models(one) for one in module.modules()):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.callback(undecided.clear)
            return run_step(*args, **kwargs)

    if models:
        wrappers.wrap(Method(trainer.strategy, step), first_step)


def _before_call(
    check: Check, trying: list[Any], tried: list[tuple[Any, set[str], Any]], model: Any, args: Any, kwargs: Any
) -> None:
    """PEFT calls a model's `forward`, which skips its hooks. The model within it is then the first to get here."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD] or ["input_ids"]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    given, tokens = {name for name, value in arguments.items() if value is not None}, tokens_in(arguments)
    if trying or tokens is None or tokens.ndim < 2 or len(args) > len(names):
        return
    for other, names_then, shape_then in tried:
        # Once it has had the batch, tokens of another shape are something else.
        if _holds(other, model) or (other is model and (names_then == given or shape_then != tokens.shape)):
            return
    trying.append(model)
    try:
        if check(model, arguments):
            tried.append((model, given, tokens.shape))
    except NoTokenOutputs:
        pass
    finally:
        trying.clear()


def _check_packs(length: int, own_collate: bool, predicts: bool, model: Any, arguments: dict[str, Any]) -> bool:
    tokens, mask, name = tokens_in(arguments), arguments.get("attention_mask"), type(model).__name__
    assert tokens is not None
    if predicts and not own_collate and tokens.shape[1] == length and _is_in_generate():
        raise OptionError(
            f"{name}.generate continues each row, and a row of Packing holds several prompts, and padding after them. "
            'Give predict a policy of its own: batching={"train": Packing(...), "predict": Pad()}.'
        )
    # A row may lack a token, for the shift. The rows of the user's `collate` may have any length.
    if not (own_collate or tokens.shape[1] >= length - 1) or _is_generating(arguments):
        return False
    if _is_own_mask(mask):
        return True  # The user has said which tokens see which.
    trial, rows = Trial(model, arguments), min(len(tokens), 2)
    try:
        fault = trial.fault_in_packs(rows)
    except NoTokenOutputs:
        raise
    except Exception as error:
        if rows > 1 and _is_right_in_one_row(trial):
            cure = "It takes one row at a time: pass batch_size=1 and eval_batch_size=1, and give Packing a longer row."
        else:
            cure = f"If the arguments are right, use TokenBudget. {_ACCEPT}"
        raise OptionError(f"{name} fails on a small pack ({type(error).__name__}: {error}). {cure}") from error
    if not fault:
        return True
    if fault == "shift":
        raise OptionError(
            f"{name} gives a document other outputs in a pack than alone, as when it counts positions in its own way. "
            f"Use TokenBudget. {_ACCEPT}"
        )
    if arguments.get("position_ids") is None or arguments.get("use_cache") is not False or mask is not None:
        cause = "it needs position_ids, use_cache=False and no attention_mask"
        cure = 'Call model(**batch) on a batch of Packing(..., style="hf"), or use TokenBudget.'
    else:
        cause = f"in transformers {sys.modules['transformers'].__version__}, it does not keep them apart"
        cure = "Use TokenBudget, which gives each document its own row."
    raise OptionError(f"{name} lets the documents of a pack see each other: {cause}. {cure} {_ACCEPT}")


def _is_right_in_one_row(trial: Trial) -> bool:
    try:
        return not trial.fault_in_packs(1)
    except Exception:
        return False


def _check_padding(
    pads_left: bool, will_pad: bool, look_again: Callable[[], None], model: Any, arguments: dict[str, Any]
) -> bool:
    """Generation goes on from a row's right edge, and a plain call counts from its left. Every call is looked at."""
    mask: Any = arguments.get("attention_mask")
    name = type(model).__name__
    if _is_own_mask(mask):
        return False
    is_full = mask is None or bool(mask.all())
    if _is_generating(arguments) or _is_in_generate():
        # An encoder within `generate` has no cache, and may have padding on either side.
        is_continued = _is_generating(arguments) or (model.can_generate() and not model.config.is_encoder_decoder)
        if is_continued and not is_full and not mask[:, -1].all():
            raise OptionError(
                f"{name} generates from rows that are padded on the right, so it would continue the padding. Give "
                'this split\'s TokenBudget or Pad padding_side="left", or "right" if that is meant.'
            )
        if is_full and will_pad and not pads_left:
            look_again()
    elif pads_left and arguments.get("position_ids") is None and (will_pad if is_full else not mask[:, 0].all()):
        raise OptionError(
            f"Prompts are padded on the left, for generation, and {name} is called plainly, so positions and indices "
            'would count the padding. Give TokenBudget or Pad padding_side="right", or "left" if that is meant.'
        )
    return False


def _is_in_generate() -> bool:
    """The arguments do not show it if there is no cache."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "transformers.generation.utils" for frame, _ in frames)


def _is_own_mask(mask: Any) -> bool:
    return mask is not None and getattr(mask, "ndim", None) != 2


def _is_generating(arguments: dict[str, Any]) -> bool:
    has_cache = any(arguments.get(name) is not None for name in ("past_key_values", "cache_params"))
    return has_cache and arguments.get("use_cache") is not False


def _text_models(module: Any) -> list[Any]:
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [one for one in module.modules() if isinstance(one, base) and one.main_input_name == "input_ids"]


def _holds(outer: Any, inner: Any) -> bool:
    return outer is not inner and any(one is inner for one in outer.modules())


def _pad_id(model: Any) -> int | None:
    configs = model.config.get_text_config(), model.config, getattr(model, "generation_config", None)
    tokens = (getattr(config, "pad_token_id", None) for config in configs)
    return next((token for token in tokens if isinstance(token, int) and token >= 0), None)


def _order_shows(trainer: Trainer) -> bool:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    is_restored = any(getattr(callback, "restores_input_order", False) for callback in callbacks)
    has_other_writer = any(isinstance(callback, BasePredictionWriter) for callback in callbacks)
    is_returned = trainer.state.fn != "predict" or trainer.predict_loop.return_predictions
    return is_returned or has_other_writer or not is_restored
