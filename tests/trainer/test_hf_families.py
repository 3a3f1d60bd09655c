"""The trial of a model, over all causal families of transformers. The judge is a pack against its documents alone."""

import logging
import multiprocessing
import resource
import signal
import warnings
from collections import defaultdict
from itertools import pairwise

import pytest
import torch

from lightning_shards import FromDataset, Packing, ShardedDataModule, ShardsError
from tests.ranks import make_trainer
from tests.tiny_models import WITH_PICTURES, small_model
from tests.trainer.test_hf_models import Calls

DOCUMENTS = [
    torch.randint(3, 200, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    for length in (131, 29, 83, 70, 7)
]


def packed(rows):
    return ShardedDataModule(val=FromDataset(DOCUMENTS), batch_size=rows, batching=Packing(160, style="hf"))


@torch.no_grad()
def truth_of(model, rows):
    worst = 0
    for batch in packed(rows).loader("val"):
        tokens, bounds = batch["input_ids"].view(1, -1), list(pairwise(batch["cu_seq_lens_q"].tolist()))
        alone = torch.cat([model(tokens[:, start:stop], use_cache=False).logits[0] for start, stop in bounds])
        try:
            logits = model(**batch).logits.flatten(0, 1)
        except Exception:
            return "fails"
        worst = max(worst, ((logits - alone).abs().max() / alone.std()).item())
    if worst > 1e-4:
        return "leaks"
    one, two = (model(**batch, num_items_in_batch=count).loss for count in (1.0, 2.0))
    return "right" if one is None or one > 1.5 * two else "ignores num_items_in_batch"


def is_refused(model, rows):
    try:
        make_trainer().validate(Calls(model), packed(rows), verbose=False)
    except ShardsError:
        return True
    return False


def judge(family, answer):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(60)
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    try:
        model = small_model(family)
        truth = truth_of(model, rows := 2)
        if truth == "fails" and is_refused(model, rows):
            truth = truth_of(model, rows := 1)
    except Exception as error:
        return answer.send(("not built", repr(error)[:80]))
    try:
        answer.send((truth, "refused" if is_refused(model, rows) else "accepted"))
    except Exception as error:
        answer.send((truth, repr(error)[:80]))


def outcomes_of(families):
    """Each in a process of its own, since a family's defaults may be huge."""
    is_refused(small_model("llama"), 2)  # For the imports.
    context, outcomes = multiprocessing.get_context("fork"), defaultdict(list)
    for family in families:
        ours, theirs = context.Pipe()
        process = context.Process(target=judge, args=(family, theirs))
        process.start()
        process.join()
        outcomes[outcome := ours.recv() if ours.poll() else ("not built", "died")].append(family)
        print(family, *outcome, sep=" | ", flush=True)
    return outcomes


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_every_family_that_leaks_is_refused_and_no_other():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    outcomes = outcomes_of([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_PICTURES])
    built = {outcome: families for outcome, families in outcomes.items() if outcome[0] != "not built"}
    assert built.pop(("ignores num_items_in_batch", "accepted")) == ["whisper"]
    assert built.keys() <= {("right", "accepted"), ("leaks", "refused"), ("fails", "refused")}
    assert sum(map(len, built.values())) > 0.75 * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
