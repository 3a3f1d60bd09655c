"""`Images`, on the CPU and with a stand-in for the GPU's decoder."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from lightning_shards import Files, FromDataset, Images, Mix, ShardedDataModule, ShardsError, TokenBudget
from lightning_shards.reading.images import gpu, stage
from lightning_shards.reading.images.options import DRAWS, crop_of
from lightning_shards.stream import chain, target
from tests.formats import awkward
from tests.pictures import KINDS, photo, saved
from tests.ranks import Trains, make_trainer, on_ranks, warnings_from
from tests.workers.test_auto import assert_same

SIZE = 48


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder(count=24):
    for number in range(count):
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Path("photos", "ab"[number % 2], f"{number:02}.jpg").write_bytes(
            saved(photo(60 + number, 80, number), subsampling=0)
        )
    return Files("photos", label="folder")


def stand_in(files, device):
    pictures = (Image.open(io.BytesIO(file.numpy().tobytes())).convert("RGB") for file in files)
    try:
        return [torch.from_numpy(np.array(picture).transpose(2, 0, 1).copy()) for picture in pictures]
    except OSError as error:
        raise RuntimeError("nvjpeg failed") from error


@pytest.fixture
def like_a_gpu(monkeypatch):
    """The link that decodes runs on the CPU. It returns the sizes of the decoder's calls."""
    calls = []
    monkeypatch.setattr(
        gpu, "_decoder", lambda: lambda files, device: calls.append(len(files)) or stand_in(files, device)
    )
    obstacle, on_cuda = target._obstacle, target.Target(torch.device("cuda"), True)
    monkeypatch.setattr(target, "_obstacle", lambda spec, _: obstacle(spec, on_cuda))
    monkeypatch.setattr(chain.OnDevice, "is_wanted", staticmethod(lambda *_: True))
    return calls


def by_pillow(data, crop):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    image = Image.fromarray((np.array(image) // 257).astype(np.uint8)) if image.mode == "I;16" else image
    image = image.convert("RGBA" if image.mode == "P" else "RGB").convert("RGB")
    crop = crop(*image.size)
    box = crop.left, crop.top, crop.left + crop.width, crop.top + crop.height
    image = image.crop(box).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    return np.array(ImageOps.mirror(image) if crop.is_flipped else image).transpose(2, 0, 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("split", "scale"), [("train", (0.08, 1)), ("val", (0.08, 1)), ("train", None)])
def test_each_kind_of_picture_is_within_2_of_pillow(split, scale, device, like_a_gpu, monkeypatch):
    images, drawn = Images(SIZE, scale=scale, device=device), []

    def noting(images, width, height, draws):
        drawn.extend([draws] if not drawn or drawn[-1] != draws else [])
        return crop_of(images, width, height, draws)

    monkeypatch.setattr(stage, "crop_of", noting)
    records = [{"name": name, "bytes": make()} for name, make in KINDS.items()]
    (batch,) = ShardedDataModule(**{split: FromDataset(records)}, images=images, shuffle=False).loader(split)
    pixels = batch["image"]
    assert list(batch) == ["name", "image"] and pixels.shape == (len(KINDS), 3, SIZE, SIZE)
    assert pixels.dtype == torch.uint8 and pixels.is_contiguous() and sum(like_a_gpu) == (8 if device == "cuda" else 0)
    for record, got, draws in zip(records, pixels.numpy(), drawn * len(records), strict=False):
        wanted = by_pillow(record["bytes"], lambda *size: crop_of(images, *size, draws))  # noqa: B023
        assert np.abs(got.astype(int) - wanted).mean() < 2, record["name"]


@given(
    st.integers(1, 5000),
    st.integers(1, 5000),
    st.lists(st.floats(0, 1, exclude_max=True), min_size=DRAWS, max_size=DRAWS),
)
def test_a_crop_lies_within_its_picture(width, height, draws):
    for crop in crop_of(Images(8), width, height, draws), crop_of(Images(8), width, height, None):
        assert 0 <= crop.left < crop.left + crop.width <= width and 0 <= crop.top < crop.top + crop.height <= height


def test_the_crops_are_those_of_a_random_resized_crop():
    crops = [
        crop_of(Images(8, scale=(0.2, 0.6)), 400, 400, one)
        for one in np.random.default_rng(0).random((2000, DRAWS)).tolist()
    ]
    left, _, wide, high, flips = np.array(crops).T
    assert np.quantile(wide * high / 400**2, [0, 0.5, 1]) == pytest.approx([0.2, 0.4, 0.6], abs=0.015)
    assert np.quantile(wide / high, [0, 0.5, 1]) == pytest.approx([0.75, 1, 4 / 3], abs=0.015)
    assert [flips.mean(), (left + wide / 2).mean() / 400] == pytest.approx([0.5, 0.5], abs=0.03)
    assert crop_of(Images(8), 640, 320, None) == (180, 20, 280, 280, False)
    assert not crop_of(Images(8, flip=False), 9, 9, [0.0] * DRAWS).is_flipped


class Keeps(ShardedDataModule):
    def keep(self, record, split):
        return record["label"] or split.rng.random() < 0.9


@pytest.mark.parametrize(("kind", "count"), [(ShardedDataModule, 24), (Keeps, 330)])
def test_workers_and_resumes_give_the_same_pixels(kind, count, eager_workers):
    files = folder(count)
    assert_same(lambda **options: kind(files, images=Images(8), batch_size=count // 12, **options))


def test_each_epoch_has_other_crops_but_in_evaluation():
    data = ShardedDataModule(
        folder(), val=FromDataset([{"bytes": KINDS["plain.jpg"]()}]), images=Images(8), shuffle=False
    )
    for split in "train", "val":
        loader = data.loader(split)
        (first,), (second,) = loader, loader
        assert first["image"].equal(second["image"]) == (split == "val")


def test_a_resume_on_other_ranks_under_a_trainer(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    folder(48)
    files = Files(tmp_path / "photos", label="folder")

    class Notes(Trains):
        def training_step(self, batch, batch_idx):
            self.steps += zip(batch["path"], batch["image"].flatten(1).tolist(), strict=True)
            return self.weight.sum()

    def fit(ranks, steps=-1, **how):
        model, saver = Notes(), ModelCheckpoint(tmp_path / str(steps), save_last=True, every_n_train_steps=1)
        trainer = make_trainer(max_steps=steps, callbacks=[saver], accumulate_grad_batches=2 // ranks)
        trainer.fit(model, ShardedDataModule(files, images=Images(4), batch_size=3, canonical_ranks=2), **how)
        return model.steps

    (whole,), first = on_ranks(1, lambda: fit(1)), on_ranks(2, lambda: fit(2, 3))
    (rest,) = on_ranks(1, lambda: fit(1, ckpt_path=tmp_path / "3" / "last.ckpt"))
    assert len(whole) == 48 and sorted(whole) == sorted(first[0] + first[1] + rest)


@pytest.mark.parametrize("share", [0.3, 1])
@pytest.mark.parametrize("kind", [ShardedDataModule, Keeps])
def test_a_batch_that_both_decode(share, kind, like_a_gpu, monkeypatch):
    files = Mix({"a": folder(), "b": FromDataset([{"path": "", "bytes": KINDS["a.gif"](), "label": 1}] * 3)})
    (wanted,) = kind(files, images=Images(SIZE, device="cpu")).loader("train")
    monkeypatch.setattr(chain, "gpu_share", lambda *_: share)
    monkeypatch.setattr(gpu, "_PIXELS_ON_A_CPU", 20_000)
    (got,) = kind(files, images=Images(SIZE), num_workers=1).loader("train")
    assert len(like_a_gpu) > 1 and sum(like_a_gpu) == pytest.approx(22 * share, abs=4)
    assert got["path"] == wanted["path"] and (got["image"].int() - wanted["image"]).abs().max() <= 2


@pytest.mark.parametrize(("workers", "uses_gpu"), [(0, True), (2, False)])
def test_auto_leaves_to_the_gpu_what_the_cores_cannot_do(workers, uses_gpu, like_a_gpu, monkeypatch):
    from lightning_shards.workers import offload

    monkeypatch.setattr(offload, "gpu_share", lambda step, decoding, other, cores: float(not cores))
    assert (
        len(list(ShardedDataModule(folder(), images=Images(8), batch_size=1, num_workers=workers).loader("train")))
        == 24
    )
    assert bool(like_a_gpu) == uses_gpu


def with_a_bad_table():
    data = bytearray(saved(photo()))
    data[data.index(b"\xff\xda") + 6] = 0x33  # A Huffman table that the file does not have.
    return bytes(data)


BROKEN = {
    "text": lambda: b"<html>Not found</html>",
    "cut": lambda: saved(photo())[:-900],
    "cut png": lambda: saved(photo(), "PNG")[:-900],
    "bad table": with_a_bad_table,
    "floats": lambda: saved(photo().convert("F"), "TIFF"),
    "32 bits": lambda: saved(photo().convert("I"), "TIFF"),
    "bomb": lambda: saved(photo(8, 8)).replace(b"\x08\x00\x08\x00\x08", b"\x08\xff\x00\xff\x00"),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_picture_is_named_at_its_own_step(fault, device, like_a_gpu):
    files, taken = folder(), []
    Path("photos/a/10.jpg").write_bytes(BROKEN[fault]())
    with pytest.raises(ShardsError, match=r'a/10\.jpg: .*on_error="shrink"'):
        taken.extend(
            ShardedDataModule(files, images=Images(8, device=device), batch_size=2, shuffle=False).loader("train")
        )
    assert len(taken) == 2


@pytest.mark.parametrize("on_error", ["skip", "shrink"])
def test_broken_pictures_are_left_out(on_error, like_a_gpu):
    files, batches = folder(), []
    for number, make in enumerate(BROKEN.values()):
        Path(f"photos/a/{2 * number:02}.jpg").write_bytes(make())
    data = ShardedDataModule(files, images=Images(8), batch_size=8, on_error=on_error, num_workers=0)
    assert warnings_from(lambda: batches.extend(data.loader("train")), ".jpg")
    assert sum(len(batch["image"]) for batch in batches) == 24 - len(BROKEN) and not like_a_gpu


def test_a_picture_that_the_gpu_refuses_goes_to_the_cpu(like_a_gpu, monkeypatch):
    (wanted,) = ShardedDataModule(folder(), images=Images(8, device="cpu")).loader("train")
    monkeypatch.setattr(gpu, "_decoder", lambda: lambda files, device: torch.zeros(1).view(2))
    (got,) = ShardedDataModule(folder(), images=Images(8, device="cuda")).loader("train")
    assert got["image"].equal(wanted["image"])


def test_tar_shards_and_parquet_from_a_hub():
    data = KINDS["plain.jpg"]()
    awkward.save("a.tar", awkward.tar([("0.left.jpg", data), ("0.cls", b"3")]))
    pq.write_table(pa.table({"image": [{"bytes": data, "path": None}], "label": [3]}), "a.parquet")
    (tar,) = ShardedDataModule(val="a.tar", images=Images(8, field="left.jpg")).loader("val")
    (hub,) = ShardedDataModule(val="a.parquet", images=Images(8, field="image.bytes")).loader("val")
    assert tar["image"].equal(hub["image"]) and "left.jpg" not in tar and list(hub) == ["image", "label"]
    with pytest.raises(ShardsError, match=r"a\.parquet, row 0: .*Images\(\.\.\., field='image\.bytes'\)"):
        list(ShardedDataModule("a.parquet", images=Images(8)).loader("train"))


def test_collate_and_batching_get_the_pixels():
    class Captions(ShardedDataModule):
        def transform(self, record, split):
            return {"bytes": record["bytes"], "input_ids": [1] * (3 + record["label"])}

    class Own(Captions):
        def collate(self, samples, split):
            return [sample["image"].shape for sample in samples]

    (batch,) = Captions(folder(), images=Images(4), batching=TokenBudget(200)).loader("train")
    assert (batch["image"].shape, batch["image"].dtype, batch["input_ids"].shape) == (
        (24, 3, 4, 4),
        torch.uint8,
        (24, 4),
    )
    assert list(Own(folder(), images=Images(4)).loader("train")) == [[(3, 4, 4)] * 24]


def test_what_cannot_work_is_refused():
    class Tuples(ShardedDataModule):
        def transform(self, record, split):
            return record["bytes"], record["label"]

    for make, message in [
        (lambda: Images(0), "size"),
        (lambda: Images(8, scale=(0.5, 2)), "two shares"),
        (lambda: Images(8, device="gpu"), "device"),
        (lambda: ShardedDataModule("photos", images=224), r"Images\(224\)"),
        (lambda: list(Tuples(folder(), images=Images(8)).loader("train")), "gives a tuple"),
        (lambda: list(ShardedDataModule(folder(), images=Images(8, device="cuda")).loader("train")), "batches on cpu"),
    ]:
        with pytest.raises(ShardsError, match=message):
            make()


def test_a_subclass_may_have_images_of_its_own():
    class Own(ShardedDataModule):
        def __init__(self):
            self.images = ["a.jpg"]
            super().__init__(FromDataset([0]))

        def transform(self, record, split):
            return self.images[record]

    assert list(Own().loader("train")) == [["a.jpg"]]


def test_it_survives_load_from_checkpoint():
    class Saves(ShardedDataModule):
        def __init__(self, train, images):
            super().__init__(train, images=images)
            self.save_hyperparameters()

    class Idle(Trains):
        def training_step(self, batch, batch_idx):
            return self.weight.sum()

    trainer = make_trainer()
    trainer.fit(Idle(), Saves(folder(), Images(8, scale=(0.5, 1), flip=False)))
    trainer.save_checkpoint("a.ckpt")
    assert repr(Saves.load_from_checkpoint("a.ckpt", weights_only=True).images) == repr(
        Images(8, scale=(0.5, 1), flip=False)
    )


def test_a_column_of_paths_is_told_to_read_them():
    Path("a.csv").write_text("file,label\na.jpg,1\nb.jpg,2\n")
    with pytest.raises(ShardsError, match=r"no bytes in the field 'file'.*read_files"):
        list(ShardedDataModule("a.csv", images=Images(8, field="file")).loader("train"))
