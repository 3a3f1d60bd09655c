"""Pairs go by name."""

import shutil

import pytest

from lightning_shards import Aligned, Files, Mix, ShardedDataModule, ShardsError, TextLines
from lightning_shards.base.errors import ResumeError
from tests.ranks import without_warnings
from tests.storage.http_server import HttpServer

TILES = ["tile.jpg", "tile_2.jpg", "tile_3.jpg"], ["tile_mask.png", "tile_2_mask.png", "tile_3_mask.png"]


def write(folder, names):
    """Each file holds its place among the names."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(number))
    return folder


def folders(at, images, masks):
    return {"x": Files(write(at / "images", images)), "y": Files(write(at / "masks", masks))}


class Numbers(ShardedDataModule):
    def collate(self, samples, split):
        return [tuple(int(value["bytes"]) for value in sample.values()) for sample in samples]


def pairs(data, split="train"):
    return sorted(pair for batch in without_warnings(lambda: list(data.loader(split)))() for pair in batch)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        TILES,
        (["a.jpg", "b.png", "c.JPG"], ["a.png", "b.png", "c.png"]),
        (["a.jpg", "a.png", "b.jpg"], ["a.jpg", "a.png", "b.jpg"]),
        (["img_001.jpg", "img_010.jpg", "img_100.jpg"], ["seg1.png", "seg10.png", "seg100.png"]),
        (["a.nii.gz", "ab.nii.gz", "b.nii.gz"], ["aseg.nii.gz", "abseg.nii.gz", "bseg.nii.gz"]),
        (["a/img_1.jpg", "a/img_2.jpg", "b/img_1.jpg"], ["a/seg_1.png", "a/seg_2.png", "b/seg_1.png"]),
        (["p1/image.png", "p2/image.png", "p3/image.png"], ["1.png", "2.png", "3.png"]),
        (["cat/z.jpg", "cat/b.jpg", "dog/a.jpg"], ["z.png", "b.png", "a.png"]),
    ],
)
def test_files_are_paired_by_name(tmp_path, images, masks):
    assert pairs(Numbers(Aligned(folders(tmp_path, images, masks)))) == [(0, 0), (1, 1), (2, 2)]


def test_also_in_a_zip_in_a_store_in_a_mix_and_with_a_holdout(tmp_path):
    parts = folders(tmp_path, *TILES)
    archive = shutil.make_archive(tmp_path / "masks", "zip", tmp_path / "masks")
    with HttpServer(tmp_path) as server:
        for masks in archive, f"{server.url}/masks.zip", [f"{server.url}/masks/{name}" for name in sorted(TILES[1])]:
            assert pairs(Numbers(Aligned({**parts, "y": Files(masks)}))) == [(0, 0), (1, 1), (2, 2)]
    names = ["a" * length for length in range(1, 41)]
    parts = folders(tmp_path / "more", [f"{name}.jpg" for name in names], [f"{name}z.png" for name in names])
    data = Numbers(Mix({"tiles": Aligned(parts)}), val=0.4)
    assert sorted(pairs(data) + pairs(data, "val")) == [(number, number) for number in range(40)]
    assert data.locate("train", [0]) == [f"{tmp_path}/more/images/a.jpg and {tmp_path}/more/masks/az.png"]


@pytest.mark.parametrize(
    ("images", "masks", "alone"),
    [
        (["a.jpg", "b.jpg", "c.jpg"], ["a.png", "c.png", "d.png"], ["b.jpg", "d.png"]),
        (["a.jpg", "b.jpg", "c.jpg"], ["a_m.png", "c_m.png"], ["b.jpg"]),
        (["i10.jpg", "i11.jpg"], ["m20.png", "m21.png"], ["i10.jpg", "i11.jpg", "m20.png", "m21.png"]),
        (["a.jpg", "a.png", "b.jpg"], ["a.gif", "b.gif", "c.gif"], ["a.jpg", "a.png", "a.gif", "c.gif"]),
    ],
)
def test_a_file_with_no_partner_is_named(tmp_path, images, masks, alone):
    parts = folders(tmp_path, images, masks)
    with pytest.raises(ShardsError, match='by="position"') as caught:
        Numbers(Aligned(parts)).plan()
    assert [name for name in images + masks if f"/{name}" in str(caught.value)] == alone
    if len(images) == len(masks):
        assert pairs(Numbers(Aligned(parts, by="position"))) == [(number, number) for number in range(len(masks))]


def texts(at, files, **options):
    for name, text in files.items():
        (at / name).write_text("".join(f"{letter}\n" for letter in text))
    source = Aligned({side: TextLines(f"{at}/*.{side}") for side in ("en", "de")}, **options)
    (batch,) = ShardedDataModule(source, shuffle=False).loader("train")
    return "".join(batch["en"]), "".join(batch["de"])


def test_parallel_text_in_files_of_other_lengths(tmp_path):
    files = {"1.en": "ab", "2.en": "c", "1.de": "A", "2.de": "BC"}
    with pytest.raises(ShardsError, match=r'1\.en has 2 records and .*1\.de has 1.*by="position"'):
        texts(tmp_path, files)
    assert texts(tmp_path, files, by="position") == ("abc", "ABC")


@pytest.mark.parametrize(
    "files",
    [
        {"1.en": "ab", "2.en": "c", "all.de": "ABC"},
        {"news.en": "ab", "web.en": "c", "0.de": "AB", "1.de": "C"},
        {"t.en": "ab", "ta.en": "c", "tz.de": "AB", "taz.de": "C"},
    ],
)
def test_parallel_text_that_fits(tmp_path, files):
    assert texts(tmp_path, files) == ("abc", "ABC")


def test_parallel_text_that_lacks_a_file_on_each_side(tmp_path):
    with pytest.raises(ShardsError, match=r"b\.en; .*d\.de"):
        texts(tmp_path, dict.fromkeys(["a.en", "b.en", "c.en", "a.de", "c.de", "d.de"], "x"))


@pytest.mark.parametrize("in_a_mix", [False, True])
def test_a_resume_keeps_the_pairs_of_its_checkpoint(tmp_path, in_a_mix):
    parts = folders(tmp_path, *TILES)

    def loader(by):
        source = Aligned(parts, by=by)
        return Numbers(Mix({"a b": source}) if in_a_mix else source, batch_size=1).loader("train")

    earlier, resumed = loader("position"), loader("name")
    next(batches := iter(earlier))
    with pytest.warns(UserWarning, match="paired the files of .* by position"):
        resumed.load_state_dict(earlier.state_dict())
    assert resumed.state_dict() == earlier.state_dict()
    assert list(resumed) == list(batches)
    with pytest.raises(ResumeError, match="pairs was 'by name'"):
        earlier.load_state_dict(loader("name").state_dict())
