"""Each way to find records in JSON or text holds on 1 and 3 ranks."""

import gzip
import json

import pytest

from lightning_shards import JsonLines, ShardedDataModule, TextLines
from tests.formats.awkward import ROWS, save
from tests.formats.test_on_ranks import Notes, Verbatim, assert_right
from tests.ranks import make_trainer, on_ranks

KEYED = json.dumps({f"id{row['id']}": row for row in ROWS})
WITH_KEYS = [row | {"__key__": f"id{row['id']}"} for row in ROWS]
SENTENCES = [f"{row['id']}\n{row['text']}" for row in ROWS]
# The file's name and text, the source's options, and the records.
FORMS = {
    "wrapped": ("a.json", json.dumps({"info": {}, "data": ROWS}), {"field": "data"}, ROWS),
    "deeper": ("b.json", json.dumps({"a": {"b": ROWS}}, indent=2), {"field": "a.b"}, ROWS),
    "one line": ("c.jsonl", json.dumps(ROWS), {"field": "*"}, ROWS),
    "keyed": ("d.json", KEYED, {"field": "*"}, WITH_KEYS),
    "keyed gzip": ("e.json.gz", gzip.compress(KEYED.encode()), {"field": "*"}, WITH_KEYS),
    "indented": ("f.json", "\n".join(json.dumps(row, indent=2) for row in ROWS), {}, ROWS),
    "paragraphs": ("g.txt", "\n\n".join(SENTENCES), {"records": "paragraphs"}, SENTENCES),
}


def source_of(folder, form):
    name, text, options, _ = FORMS[form]
    return (TextLines if "records" in options else JsonLines)(save(folder / name, text), **options)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_shuffled_epoch_has_each_record_once(tmp_path, form, world_size):
    data = Verbatim(source_of(tmp_path, form), batch_size=16, shuffle_buffer="8KB")
    loaders = [data.loader("train", rank=rank, world_size=world_size) for rank in range(world_size)]
    ranks = [[(loader.batch_info(step), batch) for step, batch in enumerate(loader)] for loader in loaders]
    assert_right(form, ranks, FORMS[form][-1])


def test_a_trainer_validates_every_form_on_three_ranks(tmp_path):
    sources = {form: source_of(tmp_path, form) for form in FORMS}

    def validate():
        model = Notes(len(FORMS))
        make_trainer().validate(model, Verbatim(val=sources, batch_size=50), verbose=False)
        return model.batches

    for form, *ranks in zip(FORMS, *on_ranks(3, validate), strict=True):
        assert_right(form, ranks, FORMS[form][-1])


def test_the_default_collate_gives_the_keys(tmp_path):
    (batch,) = ShardedDataModule(val=source_of(tmp_path, "keyed"), batch_size=len(ROWS)).loader("val")
    assert batch == {key: [record[key] for record in WITH_KEYS] for key in WITH_KEYS[0]}
