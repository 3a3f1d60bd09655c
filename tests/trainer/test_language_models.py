"""Split packs, per-token metrics and estimated lengths, under a real Trainer."""

import math
import random

import lightning as L
import pytest
import torch

from lightning_shards import Mix, Packing, ShardsError, TokenBudget
from tests.documents import WIDTH, Documents, all_tokens, lengths_of, write_documents
from tests.ranks import make_trainer, on_ranks, without_warnings
from tests.trainer.test_resume import Stop


class Notes(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches, self.rates = [], {}

    def training_step(self, batch, batch_idx):
        tokens, info = batch["input_ids"], self.trainer.datamodule.batch_info(batch_idx)
        tokens = tokens[tokens > 0]
        assert sorted(info.ids) == (tokens // WIDTH).unique().tolist() or isinstance(self.trainer.datamodule.train, Mix)
        self.batches.append([] if info.is_padding else tokens.tolist())
        self.rates[self.global_step] = self.optimizers().param_groups[0]["lr"]
        return self.weight.square()

    def validation_step(self, batch, batch_idx):
        tokens = batch["input_ids"][batch["input_ids"] > 0]
        weight = self.trainer.datamodule.batch_info(batch_idx).weight_for(torch.tensor(len(tokens)))
        self.log("loss", (tokens % WIDTH).double().sqrt().mean(), sync_dist=True, batch_size=weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class OneCycle(Notes):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Decays(Notes):
    """Its schedule is made anew on a resume, and is in no checkpoint."""

    def configure_optimizers(self):
        optimizer, total = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


class StopsAt(L.Callback):
    def __init__(self, path, step):
        self.path, self.step = path, step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)
            raise Stop


def fit(ranks, data, kind=Notes, resume=None, stop=None, allowed="$^", **options):
    def run():
        model, trainer = (
            kind(),
            make_trainer(callbacks=[StopsAt(*stop)] if stop else [], limit_val_batches=0, **options),
        )
        with pytest.raises(Stop) if stop else torch.enable_grad():
            trainer.fit(model, data, ckpt_path=resume, weights_only=True)
        return {"batches": model.batches, "rates": model.rates, "step": trainer.global_step}

    return on_ranks(ranks, without_warnings(run, but=f".*(Checkpoint directory|no `val_dataloader`|{allowed})"))


def tokens_in(ranks):
    return [token for rank in ranks for batch in rank["batches"] for token in batch]


def numbers_in(value):
    if isinstance(value, dict | list):
        return [
            number for item in (value.values() if isinstance(value, dict) else value) for number in numbers_in(item)
        ]
    return [value] if isinstance(value, int) else []


def test_split_packs_give_each_token_once_unbroken_and_over_resumes(tmp_path):
    lengths = [9, *(200 if i % 4 == 0 else n for i, n in enumerate(lengths_of(60)))]
    path = write_documents(tmp_path / "a.jsonl", lengths)
    data = Documents(path, batch_size=2, num_workers=2, batching=Packing(32, "split"))
    for ranks in 2, 3:
        unbroken = fit(ranks, data)
        assert sorted(tokens_in(unbroken)) == all_tokens(lengths)
        assert all(len(batch) == 64 for rank in unbroken for batch in rank["batches"][:-2])
    seen, resume = [], None
    for ranks, step in (2, 8), (3, 14):
        seen += tokens_in(fit(ranks, data, resume=resume, stop=(resume := tmp_path / f"{step}.ckpt", step)))
        begun = [i for i, n in enumerate(lengths) if 0 < sum(token // WIDTH == i for token in seen) < n]
        assert any(lengths[i] > 64 for i in begun)
        state = torch.load(resume, weights_only=True)["Documents"]
        assert max(numbers_in([state["holdings"], state["past"]])) < WIDTH
    assert sorted(seen + tokens_in(fit(1, data, resume=resume))) == all_tokens(lengths)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_loss_logged_with_weight_for_is_the_mean_over_tokens(tmp_path, ranks):
    sets = {"many": lengths_of(101, longest=60), "one": [1]}
    paths = {name: write_documents(tmp_path / f"{name}.jsonl", lengths) for name, lengths in sets.items()}

    def validate():
        cases = [(name, batching) for name in sets for batching in (TokenBudget(150), Packing(32, "split"))]
        modules = [Documents(val=paths[name], batch_size=4, num_workers=1, batching=one) for name, one in cases]
        return [make_trainer().validate(Notes(), data, verbose=False)[0]["loss"] for data in modules]

    means = [(torch.tensor(all_tokens(lengths)) % WIDTH).double().sqrt().mean().item() for lengths in sets.values()]
    assert on_ranks(ranks, validate) == [pytest.approx([means[0], means[0], means[1], means[1]], rel=1e-6)] * ranks


class Filtered(Documents):
    def setup(self, stage):
        super().setup(stage)
        self.every = 3  # As a tokenizer may be loaded.

    def keep(self, record, split):
        return record["id"] % self.every


@pytest.mark.parametrize(("ranks", "sharding"), [(2, "auto"), (3, "auto"), (2, "dispatch")])
def test_auto_gives_a_filter_with_packing_a_length_for_one_cycle(tmp_path, ranks, sharding):
    path = write_documents(tmp_path / "a.jsonl", lengths_of(1500))
    options = {"batch_size": 4, "num_workers": 1, "batching": Packing(64), "sharding": sharding}
    real = fit(ranks, Filtered(path, **options))[0]["step"]
    results = fit(ranks, Filtered(path, steps_per_epoch="auto", **options), OneCycle, max_epochs=2)
    assert results[0]["step"] / 2 == pytest.approx(real, rel=0.03)
    assert results[0]["rates"][results[0]["step"] - 1] == pytest.approx(0.1 / 25 / 1e4)
    # The stream carries on: the first pass is whole before the second begins.
    first_pass = [{"batches": rank["batches"][:real]} for rank in results]
    assert sorted(tokens_in(first_pass)) == [token for token in all_tokens(lengths_of(1500)) if token // WIDTH % 3]


def three_parts(folder):
    parts = {}
    for number, (name, longest, count) in enumerate([("books", 300, 150), ("web", 100, 400), ("chat", 19, 450)]):
        parts[name] = write_documents(folder / f"{name}.jsonl", lengths_of(count, longest=longest), 1000 * number)
    return Mix(parts, {"books": 0.5, "web": 0.3, "chat": 0.2}, by="tokens", length=3000)


def test_weights_by_tokens_hold_over_a_pass_that_moves_from_2_ranks_to_3(tmp_path):
    data = Documents(three_parts(tmp_path), batch_size=8, num_workers=2, batching=Packing(256, "split"))
    seen = tokens_in(fit(2, data, stop=(tmp_path / "a.ckpt", 5))) + tokens_in(fit(3, data, resume=tmp_path / "a.ckpt"))
    shares = torch.bincount(torch.tensor(seen) // WIDTH // 1000) / len(seen)
    assert shares.tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.015)


def test_a_resume_whose_longer_rows_would_move_the_shares_of_tokens_is_refused_or_weighs_anew(tmp_path):
    def data(length, **options):
        return Documents(three_parts(tmp_path), batch_size=8, batching=Packing(length, "truncate"), **options)

    def refused():
        with pytest.raises(ShardsError, match=r"'books' would give [\d.]+ times the tokens.*on_change"):
            make_trainer(limit_val_batches=0).fit(Notes(), data(256), ckpt_path=tmp_path / "a.ckpt")

    told = "Truncated|The training data has changed"
    fit(2, data(16), stop=(tmp_path / "a.ckpt", 2), allowed=told)
    on_ranks(2, refused)
    seen = tokens_in(fit(2, data(256, on_change="continue"), resume=tmp_path / "a.ckpt", allowed=told))
    shares = torch.bincount(torch.tensor(seen) // WIDTH // 1000) / len(seen)
    assert shares.tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.03)


class Unruly(Documents):
    """Its samples differ from process to process."""

    def transform(self, record, split):
        return super().transform(record, split)[: random.SystemRandom().randint(1, 300)]


def test_ranks_go_by_one_estimate_whatever_their_hooks_do(tmp_path):
    data = Unruly(three_parts(tmp_path), batch_size=8, batching=Packing(64, "split"), steps_per_epoch="auto")

    class Peeks(L.Callback):
        def on_fit_start(self, trainer, module):
            if trainer.global_rank == 1:
                next(iter(data.train_dataloader()))

    def run():
        trainer = make_trainer(max_steps=2, limit_val_batches=0, callbacks=[Peeks()])
        trainer.fit(Notes(), data)
        return data.state_dict()["estimates"], trainer.num_training_batches

    first, second = on_ranks(2, run)
    assert first == second


def test_a_resume_goes_by_the_estimates_in_the_checkpoint(tmp_path):
    class Edited(Documents):
        share = 1

        def transform(self, record, split):
            tokens = super().transform(record, split)
            return tokens[: math.ceil(len(tokens) * self.share)]

    data = Edited(three_parts(tmp_path), batch_size=8, batching=TokenBudget(2400), steps_per_epoch="auto")
    unbroken = fit(1, data, Decays)[0]
    fit(1, data, Decays, stop=(tmp_path / "a.ckpt", 5))
    data.share = 0.9
    resumed = fit(1, data, Decays, resume=tmp_path / "a.ckpt")[0]
    assert resumed["step"] == unbroken["step"] and resumed["rates"].items() <= unbroken["rates"].items()
    assert [{token // WIDTH for token in batch} for batch in resumed["batches"][:9]] == [
        {token // WIDTH for token in batch} for batch in unbroken["batches"][5:14]
    ]


@pytest.mark.parametrize(
    ("kind", "batching", "chain"),
    [
        # Ranks, accumulation and steps_per_epoch.
        (OneCycle, Packing(64), [(2, 1, 20), (1, 2, 20), (2, 1, 20)]),
        (Decays, TokenBudget(100), [(2, 1, 20), (1, 2, 40), (1, 2, 40)]),
        (Decays, Packing(64, "split"), [(1, 6, 117), (3, 2, 117), (2, 3, 117)]),
        (Decays, Packing(64), [(1, 2, "auto"), (2, 1, "auto"), (1, 2, "auto")]),
    ],
)
def test_the_same_global_batch_ends_at_the_same_step_with_the_same_rates(tmp_path, kind, batching, chain):
    path = write_documents(tmp_path / "a.jsonl", lengths_of(250))

    def run(ranks, accumulate, steps, **options):
        data = Documents(path, batch_size=2, batching=batching, steps_per_epoch=steps)
        return fit(ranks, data, kind, max_epochs=2, accumulate_grad_batches=accumulate, **options)[0]

    unbroken = run(*chain[0])
    rates = run(*chain[0], stop=(tmp_path / "a.ckpt", 14))["rates"]
    rates |= run(*chain[1], resume=tmp_path / "a.ckpt", stop=(tmp_path / "b.ckpt", 27))["rates"]
    last = run(*chain[2], resume=tmp_path / "b.ckpt")
    assert last["step"] == unbroken["step"] >= 40 and rates | last["rates"] == unbroken["rates"]


def test_auto_on_another_global_batch_keeps_the_share_of_the_epoch_that_is_left(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", lengths := lengths_of(500))
    data = Documents(path, batch_size=2, batching=Packing(32, "split"), steps_per_epoch="auto")
    seen = tokens_in(fit(1, data, stop=(tmp_path / "a.ckpt", 100))) + tokens_in(
        fit(2, data, resume=tmp_path / "a.ckpt")
    )
    assert sorted(seen) == all_tokens(lengths)
