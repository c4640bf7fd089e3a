"""What the readers share: the files of a download, and names for numbered classes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mpcache.data.dataset import sorted_labels
from mpcache.errors import MpcacheError


def has_layout(root: Path, telling: list[str], others: list[str]) -> bool:
    """Whether any `telling` file exists. If so, require all files: a partial download is another dataset."""
    found = next((name for name in telling if (root / name).is_file()), None)
    if found and (missing := [name for name in telling + others if not (root / name).exists()]):
        raise MpcacheError(
            f"{root} has {found}, but lacks {', '.join(missing)}. Complete the download, or give a table."
        )
    return found is not None


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except MpcacheError:
        raise
    except Exception as error:  # parsers raise all kinds of exceptions on damaged files
        raise MpcacheError(
            f"{path} is not as published ({type(error).__name__}: {str(error)[:100]}). Download it again."
        ) from None


def class_labels(numbers: set[int], names: Mapping[int, str]) -> dict[int, str]:
    """Name numbered classes. Prefix the numbers unless the names are distinct and sort in official order."""
    if not numbers <= names.keys():
        return {number: str(number) for number in numbers}
    in_order, digits = [names[number] for number in sorted(numbers)], len(str(max(numbers, default=0)))
    if sorted_labels(in_order) == in_order:
        return {number: names[number] for number in numbers}
    return {number: f"{number:0{digits}} {names[number]}" for number in numbers}
