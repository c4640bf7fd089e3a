"""Naming the formats of datasets that mpcache cannot read, each with a way to one that it can."""

from pathlib import Path

from mpcache.errors import MpcacheError

UNPACK, AS_FILES = "Unpack it first.", "Save its images as files, or as Parquet or tar shards."
AS_CSV = "Save it as CSV."
FORMATS = {
    (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"): (
        "a compressed tar file, which cannot be read from the middle",
        "Decompress it to a plain .tar file, or unpack it.",
    ),
    (".gz", ".bz2", ".xz", ".zst"): ("a compressed file", UNPACK),
    (".7z",): ("a 7-Zip archive", UNPACK),
    (".rar",): ("a RAR archive", UNPACK),
    (".arrow", ".feather"): ("an Arrow file", "Save it as Parquet, such as with `to_parquet`."),
    (".tfrecord", ".tfrecords", ".tfrec"): ("a TFRecord file", AS_FILES),
    (".mdb", ".lmdb"): ("an LMDB database", AS_FILES),
    (".rec",): ("a RecordIO file", AS_FILES),
    (".npy", ".npz"): ("a NumPy file", AS_FILES),
    (".pkl", ".pickle", ".pt", ".pth"): ("a pickle, which could run code", AS_FILES),
    (".mat",): ("a MATLAB file", AS_FILES),
    (".nii",): ("a NIfTI volume", AS_FILES),
    (".mp4", ".mov", ".avi", ".mkv"): ("a video", "Save its frames as images."),
    (".db", ".sqlite", ".sqlite3"): ("an SQLite database", AS_CSV),
    (".numbers",): ("a Numbers spreadsheet", AS_CSV),
}


def refuse_unsupported(path: Path) -> None:
    name = path.name.lower().partition("-0")[0] if ".tfrecord-" in path.name else path.name.lower()
    for suffixes, (kind, remedy) in FORMATS.items():
        if name.endswith(suffixes) and not path.is_dir():
            raise MpcacheError(f"{path} is {kind}. mpcache does not read that format. {remedy}")
