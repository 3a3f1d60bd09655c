"""Makes all ranks of a run go by the same estimates, even if a hook gives other results on each."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from ..loading.estimates import Agree, with_estimates
from ..loading.spec import Spec
from ..plan.hashing import key_of
from ..torch_internals import default_store


class SharedEstimates:
    def __init__(self, run_name: str | None) -> None:
        """The name is the same on all ranks, or None if they have no key-value store."""
        self._run_name = run_name
        self._answers: dict[int, Any] = {}

    def add_to(self, spec: Spec, agree: Agree | None = None) -> Spec:
        def remembered(question: Any, estimate: Callable[[], Any]) -> Any:
            split = spec.hooks.split
            key = key_of(split, split.name, json.dumps([spec.data.fingerprint(), question]))
            if key not in self._answers:
                self._answers[key] = (agree or partial(self._first, key))(question, estimate)
            return self._answers[key]

        # The Tuner may try such a batch size, which the loader deals with.
        return spec if spec.drops_everything else with_estimates(spec, remembered)

    def _first(self, key: int, question: Any, estimate: Callable[[], Any]) -> Any:
        """The first rank's answer. It is no collective, since a user may ask for a loader on one rank only."""
        if self._run_name is None:
            return estimate()
        name = f"lightning_shards/estimates/{self._run_name}/{key}"
        return json.loads(default_store().compare_set(name, "", json.dumps(estimate())))
