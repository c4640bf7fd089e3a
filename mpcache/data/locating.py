"""Finding the files that a table means, when its paths are bare ids or come from another machine."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from mpcache.data.containers import exists
from mpcache.data.dataset import Item
from mpcache.data.formats import has_image_suffix
from mpcache.data.listing import find_images
from mpcache.data.spelling import without_invisible
from mpcache.data.split_names import split_of_path
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log

USUAL_SUFFIXES = (".jpg", ".JPG", ".jpeg", ".JPEG", ".png", ".PNG", ".tif", ".tiff", ".webp", ".bmp")
MORE_SUFFIXES = (".dcm", ".heic", ".HEIC")
UPLOAD_MARK = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before the name of an uploaded file


def normal_path(path: str) -> str:
    path = path.replace("\\", "/")
    return path if ".." in path else posixpath.normpath(path)  # `..` after a link is not the parent


def name_on_disk(root: Path, path: str) -> str:
    """Find the file's name on disk, which may differ in Unicode form (macOS) or have an added suffix."""
    if (path.isascii() and has_image_suffix(path)) or exists(root / path):
        return path
    forms = {
        unicodedata.normalize(form, one) for form in ("NFC", "NFD") for one in (path, without_invisible(path))
    }
    for suffixes in (USUAL_SUFFIXES, MORE_SUFFIXES):
        names = [form + suffix for form in forms for suffix in ([""] if has_image_suffix(form) else suffixes)]
        found = [name for name in sorted(names) if exists(root / name)]
        if len({os.path.splitext(name)[1].lower() for name in found}) > 1:
            raise MpcacheError(f"{path} could be any of {some_of(found)}. Add the suffix in the table.")
        if found:
            return found[0]
    return path


def located(items: list[Item], table: Path, root: Path, start: str = "") -> list[Item]:
    """Give the items their paths from `root`. The table's own paths may start from its folder `start`.

    Files are searched for only if no path leads to one. A single missing file must not get a namesake.
    """
    for folder in dict.fromkeys((start, "")):
        found = [item._replace(path=name_on_disk(root, posixpath.join(folder, item.path))) for item in items]
        if any(exists(root / item.path) and not os.path.isdir(root / item.path) for item in found):
            return found
    index = _Index(find_images(root))
    splits = {item.path: item.split or split_of_path(posixpath.join(start, table.name)) for item in items}
    matches = {path: index.matches(path, split) for path, split in splits.items()}
    meaning: dict[str, str] = {}
    for path, files in matches.items():
        if len(files) > 1:
            raise MpcacheError(
                f"{table}: {path} could be any of {some_of(files)}. Give their folder with --root."
            )
        if files and meaning.setdefault(files[0], path) != path:
            raise MpcacheError(
                f"{table}: both {meaning[files[0]]} and {path} could be {files[0]}. Correct the paths."
            )
    if meaning:
        file, path = next(iter(meaning.items()))
        log.info("The images are matched by their names, such as %s to %s.", path, file)
    return [item._replace(path=next(iter(matches[item.path]), item.path)) for item in items]


class _Index:
    def __init__(self, images: Iterable[str]) -> None:
        self._by_name, self._folders = defaultdict(list), set()
        for path in images:
            *folders, name = _comparable(path).split("/")
            self._folders.update(folders)
            stem = posixpath.splitext(name)[0]
            # A spreadsheet drops the zeros of 007, and Label Studio the spaces and brackets of a name.
            unpadded = (stem.lstrip("0") or "0") if stem.isdecimal() else stem
            for key in {name, stem, unpadded, re.sub(r"[^\w.-]", "", name.replace(" ", "_"))}:
                self._by_name[key].append(path)

    def matches(self, path: str, split: str) -> list[str]:
        """Return the files that suit the path best."""
        from_address = unquote(path.partition("?d=")[2] or path.partition("?")[0])
        for spelling in (path, from_address):
            *folders, name = _comparable(spelling).split("/")
            if files := self._by_name.get(name) or self._by_name.get(UPLOAD_MARK.sub("", name)):
                break
        else:
            return []
        is_from_elsewhere = path.startswith("/") or ":" in path
        if folders and folders[-1] not in self._folders and not is_from_elsewhere:
            files = [file for file in files if "/" not in file]  # images/1.png must not become masks/1.png
        for depth, folder in enumerate(reversed(folders), 2):  # as far as the table's folders exist here
            if folder not in self._folders or (depth > 2 and len(files) == 1):
                break
            files = [file for file in files if _comparable(file).split("/")[-depth : 1 - depth] == [folder]]
        of_split = [file for file in files if split and split_of_path(posixpath.dirname(file)) == split]
        return of_split or [file for file in files if not (split and _is_of_other_side(file, split))]


def _is_of_other_side(file: str, split: str) -> bool:
    """Validation rows may be drawn from the training folder, but test images are another set."""
    own = split_of_path(posixpath.dirname(file))
    return own == "test" and split != "test"


def _comparable(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()
