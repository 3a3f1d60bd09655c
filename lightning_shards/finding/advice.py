"""What to tell a user whose files have an extension that no format takes."""

import re

from ..storage.names import format_suffix

_CHUNKS = {
    "Mosaic MDS": (re.compile(r".*\.mds(\.\w+)?"), "streaming.LocalDataset"),
    "LitData": (re.compile(r"chunk-\d+-\d+(\.[\w:]+)?\.bin"), "litdata.StreamingDataset"),
}
_TABLE = re.compile(r"\.(data|tab|psv|[ct]sv[0-9]+)")
_BINARY = re.compile(
    r"\.(jpe?g|png|gif|bmp|webp|tiff?|dcm|nii|wav|flac|mp3|ogg|m4a|mp4|avi|mkv|mov|webm|pdf|xlsx?"
    r"|pth?|ckpt|safetensors|pkl|pickle|h5|hdf5?|nc|mat|tfrecords?|mdb|db|sqlite3?|avro|orc)"
)


def advice_on_chunks(name: str) -> str | None:
    """For a file of another loader's own format."""
    if ".mds" not in name and not name.endswith(".bin"):
        return None
    base = re.split(r"[/\\]", name)[-1]
    for kind, (pattern, dataset) in _CHUNKS.items():
        if pattern.fullmatch(base):
            return (
                f"It is in the {kind} format, which only its own library reads. Open the folder with that, and "
                f"wrap the dataset: FromDataset({dataset}(...))."
            )
    return None


def advice_on(name: str, path: str = "path") -> str | None:
    """How to read such files, if the name tells. `path` is the code that stands for them."""
    suffix = format_suffix(name)
    if _TABLE.fullmatch(suffix):
        delimiter = {".ts": r', delimiter="\t"', ".ta": r', delimiter="\t"', ".ps": ', delimiter="|"'}
        return f"If it is a table, use Csv({path}{delimiter.get(suffix[:3], '')})."
    if suffix == ".zip" and ".zip/" in name.lower():
        return "A zip inside a zip cannot be read in place. Unzip the outer one, and give the folder."
    if _BINARY.fullmatch(suffix):
        return (
            f"To get each {suffix} file as a record of bytes, use Files({path}). Or load them in a torch Dataset, "
            "and wrap it in FromDataset(...)."
        )
    if suffix in (".bin", ".idx") and not advice_on_chunks(name):
        return f"If it holds tokens, use Tokens({path if suffix == '.bin' else 'folder'}, length)."
    return advice_on_chunks(name)
