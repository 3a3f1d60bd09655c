"""Where `self.fitted` comes from: a checkpoint, another rank, or the `fit_data` hook.

Once known, it is a plain attribute of the DataModule. So hooks pay nothing for it, and workers get it with their copy.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..base.errors import OptionError
from ..base.portable import from_text, to_text
from ..plan import key_of
from ..ranks.agreement import processes
from ..ranks.once import made_once
from ..sources.holdout import Side
from ..spec.spec import Spec
from ..spec.whole_pass import call_on_whole_pass
from ..stream.state import FITTED_KEY, FORMAT_KEY, FORMAT_VERSION, check_format
from ..trainer.internals.early import states_in_checkpoint, tell_parent
from . import splits
from .hooks import DefaultHooks

_KEPT, _IS_RUNNING = "_shards_fitted", "_shards_is_fitting"
# Outside a Trainer's run, how often this process has asked the job for the result of one kind of DataModule.
_ASKED: Counter[int] = Counter()
_TO_LOAD = "Pass the Trainer the training run's ckpt_path=, or give data.load_state_dict that run's data.state_dict()."


class _Kept(NamedTuple):
    text: str
    value: Any
    holdouts: list[Any] | None
    """Those that the hook did not see. None if the value came from a state or from the user."""


class Fitted:
    """The attribute until it has a value. An attribute of a subclass's own comes before it."""

    def __init__(self, view: Callable[[Any], Any]) -> None:
        self._view = view

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner: Any = owner

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return self
        if fitting := Fitting.of(module, self._view):
            fitting.text()
            return vars(module)["fitted"]
        if hasattr(later := super(self._owner, module), "fitted"):
            return later.fitted
        raise AttributeError(f"{type(module).__name__} has no `fitted`, since it defines no `fit_data(self, batches)`.")


@dataclass(frozen=True, eq=False)
class Fitting:
    """A view of a DataModule that has the hook."""

    module: Any
    wiring: Callable[[Any], Any]

    @classmethod
    def of(cls, module: Any, wiring: Callable[[Any], Any]) -> "Fitting | None":
        """None also if a subclass has something else of that name."""
        hook = inspect.getattr_static(module, "fit_data")
        if hook is DefaultHooks.fit_data or not inspect.isroutine(hook):
            return None
        try:
            inspect.signature(module.fit_data).bind(None)
        except TypeError:
            return None
        return cls(module, wiring)

    def text(self) -> str:
        """The value as a state holds it. Afterwards, `fitted` is there."""
        own = vars(self.module)
        if _IS_RUNNING in own:
            raise OptionError(
                "self.fitted is asked for while fit_data runs, by it or by `keep`, which chooses its records. Use "
                "self.fitted only in the later hooks."
            )
        if not self._is_settled():
            own.pop("fitted", None)
            self._settle(self.wiring(self.module))
        text: str = own[_KEPT].text
        return text

    def load(self, state: Mapping[str, Any]) -> bool:
        """Whether the state has a value."""
        if has_one := FORMAT_KEY in state and FITTED_KEY in state:
            check_format(state)
            _keep(self.module, (state[FITTED_KEY], None))
        return has_one

    def load_checkpoint(self, trainer: Any) -> bool:
        """A model may need the value to build its layers, before Lightning has loaded the checkpoint."""
        return any(map(self.load, states_in_checkpoint(trainer)))

    def join(self, trainer: Any) -> None:
        """For a loader that a Trainer gets without its DataModule."""
        if not self.load_checkpoint(trainer) and not self._is_settled():
            self._check_may_run(trainer)

    def state(self) -> dict[str, Any]:
        """It does not run the hook."""
        self._is_settled()
        kept = vars(self.module).get(_KEPT)
        return {FORMAT_KEY: FORMAT_VERSION, FITTED_KEY: kept.text} if kept else {}

    def begin_run(self, trainer: Any) -> None:
        """The run may have a checkpoint, and its ranks may each have worked out a value of their own before it."""
        own = vars(self.module)
        self._is_settled()
        own.pop("fitted", None)
        tell_parent(trainer, lambda: (kept := own.get(_KEPT)) and (kept.text, kept.holdouts), _keep)

    def check_was_held_out(self, side: Side | None) -> None:
        kept = vars(self.module).get(_KEPT)
        if not (side and side.name in ("val", "test") and kept and kept.holdouts is not None):
            return
        if (holdout := getattr(side, side.name)) not in kept.holdouts:
            raise OptionError(
                f"{side.name}={holdout!r} was set after fit_data had run, which may have seen its records. Make a new "
                "DataModule for it. To keep the value all the same, call data.load_state_dict(data.state_dict())."
            )

    def _is_settled(self) -> bool:
        """A value that the user has assigned counts, but not an empty one that only declares the attribute."""
        own = vars(self.module)
        if "fitted" in own and _KEPT in own and own["fitted"] is own[_KEPT].value:
            return True
        given = own.get("fitted")
        if given is None or (isinstance(given, bool | dict | list) and not given):
            return False
        _keep(self.module, (to_text(given, "self.fitted"), None))
        return True

    def _settle(self, wiring: Any) -> None:
        module, trainer = self.module, wiring.trainer
        if trainer is not None and self.load_checkpoint(trainer):
            return
        kept, run = vars(module).get(_KEPT), trainer and wiring.ties.run
        name = run.ranks.name if run else None if kept or processes() == 1 else self._name_in_job(wiring)

        def make() -> str:
            return kept.text if kept else self._fit(wiring)

        text = made_once(name, make, "run fit_data", module.sharding == "dispatch") if name else make()
        side = None if kept else splits.sets_of(module, "train").get(None)
        holdouts = [side.val, side.test] if isinstance(side, Side) else []
        _keep(module, (text, kept.holdouts if kept else holdouts))

    def _name_in_job(self, wiring: Any) -> str:
        """With no run to go by, ranks tell that they ask for the same by the class, its settings and the data."""
        module = self.module
        settings = [(name, one) for name, one in vars(module).items() if isinstance(one, str | int | float)]
        data = None if module.sharding == "dispatch" else self._training(wiring).opened.fingerprint()
        _ASKED[key := key_of(type(module).__qualname__, ascii([settings, data]))] += 1
        return f"fit_data {key} {_ASKED[key]}"

    def _check_may_run(self, trainer: Any) -> None:
        """Other records, or the same in another order, give another vocabulary than the model was trained with."""
        if trainer is not None and trainer.state.fn != "fit":
            raise OptionError(
                f"trainer.{trainer.state.fn.value} needs the result of {type(self.module).__name__}.fit_data, and does "
                f"not run that hook, since a trained model needs the result that it was trained with. {_TO_LOAD} For a "
                "model that is not trained yet, ask for data.fitted before you call the Trainer."
            )

    def _training(self, wiring: Any) -> Spec:
        if splits.training_data(self.module) is None:
            raise OptionError(
                f"{type(self.module).__name__}.fit_data has no train data to run on, and no checkpoint has given its "
                f"result. {_TO_LOAD} To train a new model, pass train=."
            )
        spec: Spec = wiring.spec_by_hand("train", None)
        opened = wiring.ties.run and wiring.ties.run.open_already(spec)
        # Not the global seed, which may differ by rank, and from that of the run that trained the model.
        return replace(spec, given=opened or spec.given, seed=self.module.seed or 0)

    def _fit(self, wiring: Any) -> str:
        self._check_may_run(wiring.trainer)
        spec, own = self._training(wiring), vars(self.module)
        own[_IS_RUNNING] = None
        try:
            result = call_on_whole_pass(self.module.fit_data, spec)
        finally:
            del own[_IS_RUNNING]
        if result is None:
            raise OptionError(
                f"{type(self.module).__name__}.fit_data returned None. Return what it has found, which becomes "
                "self.fitted: attributes that it sets reach no other rank and no checkpoint. If it is not meant as the "
                "hook, rename it."
            )
        return to_text(result, "fit_data's result")


def _keep(module: Any, found: tuple[str, list[Any] | None] | None) -> None:
    """Every rank reads the value from its text, so that a first run has just what a resumed one has."""
    if found is not None:
        (text, holdouts), own = found, vars(module)
        value = own[_KEPT].value if _KEPT in own and own[_KEPT].text == text else from_text(text)
        own.update({_KEPT: _Kept(text, value, holdouts), "fitted": value})
