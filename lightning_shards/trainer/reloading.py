"""What a new training loader takes over from the last one, when Lightning reloads it or `fit` is called again."""

from ..loading.estimates import with_saved_estimates
from ..loading.loader import Loader
from ..loading.spec import Spec
from ..loading.state import EpochPosition, dump_state, order_options
from .agreement import TrainerAgreement


def like_the_last(spec: Spec, last: Spec) -> Spec:
    """With its estimates and its length of an epoch, where those still hold."""
    same_data = last.fingerprint() == spec.fingerprint()
    if same_data:
        spec = with_saved_estimates(spec, last.estimates._asdict())
    if spec.options.steps_per_epoch == "auto" and not (same_data and last.options == spec.options):
        return spec
    is_alike = (last.options.steps_per_epoch, last.turns) == (spec.options.steps_per_epoch, spec.turns)
    return spec.with_epoch_steps(last.epoch_steps) if is_alike else spec


def carried_over(ranks: TrainerAgreement, last: Loader, loader: Loader, at: EpochPosition) -> EpochPosition:
    """Where the new loader starts, given where the last one would have."""
    old, new, position = last.stream.spec, loader.stream.spec, at.position
    if not new.options.continues and _order_of(old) != _order_of(new):
        fresh = position.next_pass() if position.is_begun else position
        return at._replace(position=fresh.new_phase(new.topology))
    loads, moved = new.options.continues or old.history, old.topology != new.topology or old.options != new.options
    if (loads or moved) and position.buffers and ranks.only_first_saves:
        at = at._replace(position=position._replace(buffers=ranks.of_first(position.buffers)))
    if loads:
        at = loader.stream.load(dump_state(old, at))
    return at._replace(position=at.position.new_phase(new.topology)) if moved else at


def _order_of(spec: Spec) -> object:
    return spec.seed, order_options(spec), spec.fingerprint(), spec.estimates.lengths
