"""Everything can be set through LightningCLI."""

import inspect
import json
import re
import sys
import sysconfig
from pathlib import Path

import lightning as L
import pytest
import yaml
from jsonargparse._util import get_import_path
from lightning.pytorch.cli import LightningCLI

import lightning_shards as shards
from lightning_shards import ShardedDataModule
from lightning_shards.contract import restored, storable
from tests.ranks import Trains

OPTIONS = {
    "batch_size": 3,
    "eval_batch_size": 5,
    "num_workers": 2,
    "worker_type": "thread",
    "pin_memory": True,
    "prefetch_factor": 4,
    "persistent_workers": False,
    "multiprocessing_context": "spawn",
    "shuffle": False,
    "seed": 7,
    "shuffle_buffer": "1MB",
    "drop_last": True,
    "sharding": "stride",
    "steps_per_epoch": 9,
    "on_error": "skip",
    "max_bad_share": 0.5,
    "canonical_ranks": 8,
    "collate_in_workers": True,
    "on_change": "continue",
    "restore_position": False,
    "cache_dir": "indexes",
    "train": "a/*.jsonl",
    "val": ["a.jsonl", "b.jsonl"],
    "test": {"near": "a.jsonl", "far": ["b.jsonl", "c.jsonl"]},
    "predict": "memory://b/prompts",
    "splits_from": "folder",
}
FILES = {
    "paths": ["a", "memory://b/c"],
    "max_record_bytes": 1000,
    "storage_options": {"anon": True},
    "remote_cache": "5KB",
    "retry_for": 90.5,
    "unpack": True,
}
TABLE = {**FILES, "columns": ["text"], "partitioning": "hive"}
DIALECT = {"delimiter": ";", "skip_lines": 2, "quoting": False, "quotechar": "'", "escapechar": "^", "header": True}
CELLS = {"names": ["a", "b"], "columns": ["b"], "fill": "nan", "types": {"b": "float32"}}
TEXT = {**FILES, "encoding": "cp1252"}
FACTORY = "sysconfig.get_path_names"
CLASSES = {
    "JsonLines": ("data.train", {**TEXT, "field": "a.b"}),
    "TextLines": ("data.val", {**TEXT, "records": "paragraphs"}),
    "Csv": ("data.test", {**TEXT, **DIALECT, **CELLS}),
    "Parquet": ("data.predict", TABLE),
    "Arrow": ("data.train", TABLE),
    "Arrays": ("data.train", {**FILES, "records": "arrays", "columns": ["x"]}),
    "Tar": ("data.train", FILES),
    "Tokens": ("data.train", {**FILES, "length": 9, "dtype": "uint16", "overlap": 1}),
    "Files": (
        "data.train",
        {key: value for key, value in FILES.items() if key != "unpack"}
        | {"match": ["jpg"], "label": "folder", "classes": ["a", "b"]},
    ),
    "Weighted": ("data.train", {"source": "photos", "weights": [0.5, 2.0]}),
    "Wrapper": ("data.train", {"source": "a.txt"}),
    "Windows": ("data.train", {"source": "a.csv", "length": 9, "stride": 2, "by": "shop"}),
    "Aligned": ("data.train", {"parts": {"source": "a.en", "target": ["a.de"]}, "by": "position"}),
    "Mix": (
        "data.train",
        {"parts": {"a": "a.txt"}, "weights": {"a": 0.5}, "length": 10, "by": "tokens", "batches": "one_part"},
    ),
    "Cached": ("data.train", {"source": "a.txt", "function": FACTORY, "version": 2}),
    "FromDataset": ("data.train", {"dataset": FACTORY}),
    "FromIterable": ("data.train", {"factory": FACTORY, "length": 4, "buffer_records": 2}),
    "Shared": ("data.train", {"factory": FACTORY}),
    "TokenBudget": (
        "data.batching",
        {"max_tokens": 100, "too_long": "skip", "pad_id": 1, "padding_side": "left", "pool_size": 9}
        | {"pad_values": {"upos": -100}},
    ),
    "Pad": ("data.batching", {"pad_id": 1, "padding_side": "left", "pad_values": {"upos": -100}}),
    "Packing": (
        "data.batching",
        {"length": 100, "too_long": "split", "pad_id": 1, "separator": 2, "style": "hf", "pad_values": {"upos": -100}},
    ),
    "Images": ("data.images", {"size": 8, "field": "jpg", "scale": None, "flip": False, "device": "cpu"}),
    "DataMonitor": ("trainer.callbacks", {"every_n_steps": 3, "stuck_after": 1.5}),
    "PredictionWriter": ("trainer.callbacks", {"path": "out.parquet", "record_id": False, "resume": True}),
}


class Model(L.LightningModule):
    pass


@pytest.fixture(autouse=True)
def no_command_line(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.chdir(tmp_path)


def build(*flags):
    defaults = {"accelerator": "cpu", "logger": False}
    options = {"run": False, "seed_everything_default": False, "auto_configure_optimizers": False}
    return LightningCLI(Model, ShardedDataModule, args=list(flags), trainer_defaults=defaults, **options)


@pytest.fixture
def printed(capsys):
    def printed(*flags):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            build(*flags)
        output = capsys.readouterr()
        assert not stop.value.code, output.err
        return output.out

    return printed


def saved(config):
    Path("config.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config, sort_keys=False))
    return "--config=config.yaml"


def flags_of(prefix, options):
    return [f"--{prefix}.{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in options.items()]


def spec(name, **arguments):
    return {"class_path": f"lightning_shards.{name}", "init_args": arguments}


def assert_has_help(text, prefix, names):
    for name in names:
        words = re.search(rf"^  --{re.escape(prefix)}\.(?:init_args\.)?{name} .*?(?:\n +|  +)(\S.*)", text, re.M)
        assert words and not words[1].startswith("("), f"{name} has no help"


def test_the_tables_here_are_complete():
    assert {*OPTIONS, "batching", "images"} == set(inspect.signature(ShardedDataModule).parameters)
    public = [getattr(shards, name) for name in shards.__all__]
    kinds = shards.Source, L.Callback, shards.Packing.__base__, shards.Images
    assert set(CLASSES) == {
        c.__name__ for c in public if inspect.isclass(c) and issubclass(c, kinds) and not inspect.isabstract(c)
    }


def test_every_option_of_the_data_module(printed):
    flags = flags_of("data", OPTIONS)
    config = printed(*flags, "--print_config")
    assert yaml.safe_load(config)["data"] == {**OPTIONS, "batching": None, "images": None}
    for arguments in flags, [saved(config)]:
        data = build(*arguments).datamodule
        assert {name: getattr(data, name) for name in OPTIONS} == OPTIONS
    assert_has_help(printed("--help"), "data", [*OPTIONS, "batching", "images"])


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_goes_from_flags_through_yaml_to_an_object(printed, name):
    place, arguments = CLASSES[name]
    group, key = place.split(".")
    choice = f"--{place}{'+' if key == 'callbacks' else ''}=lightning_shards.{name}"
    config = printed(choice, *flags_of(place, arguments), "--print_config")
    written = yaml.safe_load(config)[group][key]
    assert (written[0] if key == "callbacks" else written)["init_args"] == arguments
    cli = build(saved(config))
    made = cli.trainer.callbacks[0] if key == "callbacks" else getattr(cli.datamodule, key)
    functions = {key: sysconfig.get_path_names for key, value in arguments.items() if value == FACTORY}
    wanted = getattr(shards, name)(**arguments | functions)
    assert type(made) is type(wanted)
    if isinstance(made, shards.FileSource):
        assert vars(made) == vars(wanted)
    else:
        kept = [key for key in vars(wanted) if key.lstrip("_") in arguments]
        assert len(kept) == len(arguments) and [vars(made)[key] for key in kept] == [vars(wanted)[key] for key in kept]
    assert_has_help(printed(f"--{place}.help=lightning_shards.{name}"), place, arguments)


def test_nested_sources_and_sets_read_their_files(printed):
    Path("a.en").write_text("one\n")
    Path("a.de").write_text("fünf\n", encoding="cp1252")
    german = spec("TextLines", paths="a.de", encoding="cp1252")
    pairs = spec("Aligned", parts={"en": "a.en", "de": german})
    Path("b.de").write_bytes(Path("a.de").read_bytes())
    sets = {"pairs": pairs, "german": spec("TextLines", paths="b.de", encoding="cp1252")}
    config = saved({"data": {"train": spec("Mix", parts={"pairs": pairs}), "val": sets}})
    for step in range(2):
        data = build(config if step == 0 else saved(printed(config, "--print_config"))).datamodule
        assert list(data.loader("train")) == list(data.loader("val", name="pairs")) == [{"en": ["one"], "de": ["fünf"]}]
        assert list(data.loader("val", name="german")) == [["fünf"]]


def test_a_policy_for_each_split_and_auto(printed):
    batching = {
        "train": spec("Packing", length=8, too_long="split"),
        "val": None,
        "predict": spec("TokenBudget", max_tokens=9),
    }
    config = saved({"data": {"batching": batching, "steps_per_epoch": "auto"}})
    for step in range(2):
        data = build(config if step == 0 else saved(printed(config, "--print_config"))).datamodule
        assert data.batching == {"train": shards.Packing(8, "split"), "val": None, "predict": shards.TokenBudget(9)}
        assert data.steps_per_epoch == "auto"


MISSPELLED = spec("Csv", paths="a.csv", delimeter=";")


@pytest.mark.parametrize(
    "data",
    [
        {"train": MISSPELLED},
        {"val": MISSPELLED},
        {"val": {"near": MISSPELLED}},
        {"train": spec("Mix", parts={"a": MISSPELLED})},
        {"batching": spec("Packing", length=8, delimeter=";")},
        {"batching": {"train": spec("Packing", length=8, delimeter=";")}},
    ],
)
def test_a_misspelled_argument_is_named(capsys, data):
    with pytest.raises(SystemExit) as stop:
        build(saved({"data": data}))
    assert stop.value.code and "delimeter" in capsys.readouterr().err


def test_a_misspelled_flag_is_named(capsys):
    with pytest.raises(SystemExit) as stop:
        build("--data.train=lightning_shards.Csv", "--data.train.paths=a.csv", "--data.train.delimeter=;")
    assert stop.value.code and "delimeter" in capsys.readouterr().err


def test_a_class_that_the_parser_takes_for_a_path_gets_our_error():
    with pytest.raises(shards.ShardsError, match=r"was taken as a path.*missing or misspelled"):
        build("--data.train=lightning_shards.Cvs").datamodule.plan("train")


def test_a_function_named_on_the_command_line_is_called():
    """Older versions of jsonargparse hand over the text, whose letters would be the records."""
    data = build("--data.train=lightning_shards.FromDataset", f"--data.train.dataset={FACTORY}").datamodule
    assert sorted(next(iter(data.loader("train")))) == sorted(sysconfig.get_path_names())


class Saves(ShardedDataModule):
    def __init__(self, prompt: str = "Is a?b=c", **options):
        super().__init__(**options)
        self.save_hyperparameters()


def fit(*flags):
    defaults = {"accelerator": "cpu", "max_steps": 1, "enable_progress_bar": False, "enable_model_summary": False}
    return LightningCLI(Trains, Saves, args=["fit", *flags], trainer_defaults=defaults, auto_configure_optimizers=False)


@pytest.mark.filterwarnings("ignore")
def test_the_saved_config_holds_no_credential_and_a_run_from_it_says_what_to_supply(store, tmp_path):
    url = store.put("a.jsonl", b'{"id": 1}\n')
    store.put("b.jsonl", b'{"id": 2}\n')
    options = {"headers": {"X-Token": "HUSH"}, "timeout": 60, "ssl": False}
    signed = url.replace("//", "//me:HUSH HUSH@") + "?sig=HUSH"
    parts = {"a": {"class_path": "JsonLines", "init_args": {"paths": url, "storage_options": options}}, "b": signed}
    fit(saved({"data": {"train": spec("Mix", parts=parts), "test": {"a": [signed.replace("a.jsonl", "b.jsonl")]}}}))
    assert {"HUSH", ""} == {request.header("X-Token") for request in store.server.requests}
    written = {path.suffix: path for path in (tmp_path / "lightning_logs").rglob("*.*")}
    assert ".ckpt" in written and not any(b"HUSH" in path.read_bytes() for path in Path("lightning_logs").rglob("*.*"))
    data = yaml.safe_load(Path(config := "lightning_logs/version_0/config.yaml").read_text())["data"]
    first = (parts := data["train"]["init_args"]["parts"])["a"]
    assert (data["train"]["class_path"], first["class_path"]) == ("lightning_shards.Mix", "lightning_shards.JsonLines")
    assert first["init_args"]["storage_options"] == options | {"headers": {"X-Token": "***"}}
    assert data["prompt"] == "Is a?b=c"
    with pytest.raises(
        shards.ShardsError, match=r"a\.jsonl comes from a saved config.*storage_options.headers.X-Token"
    ):
        fit(f"--config={config}")
    first["init_args"]["storage_options"] = options
    with pytest.raises(shards.ShardsError, match="Supply the URL's login and the URL's query"):
        fit(saved({"data": data}))
    parts["b"] = signed
    fit(saved({"data": data}))


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_given_by_its_name_is_saved_by_its_public_path(name):
    assert get_import_path(getattr(shards, name)) == f"lightning_shards.{name}"


def test_a_schedule_survives_yaml_and_a_checkpoint():
    schedule = {0: {"a": 1, "b": 0}, 9000: {"a": 0.5, "b": 2}}
    config = {"data": {"train": spec("Mix", parts={"a": "a.txt", "b": "b.txt"}, weights=schedule)}}
    mix = build(saved(config)).datamodule.train
    assert mix.weights == schedule == restored(storable(mix), "train").weights
