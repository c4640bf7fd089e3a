"""Label tables in JSON: an object on each line, an array, or Label Studio's export."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mpcache.data.annotations import coco_rows, is_coco
from mpcache.data.columns import NoLabelTableError
from mpcache.data.formats import has_image_suffix
from mpcache.data.records import JsonNumber, Table
from mpcache.errors import MpcacheError
from mpcache.progress import log
from mpcache.specs import Json


class RepeatedNameError(MpcacheError):
    def __init__(self, where: object, name: str) -> None:
        super().__init__(where, name)
        self.where = where
        self.name = name

    def __str__(self) -> str:
        return f"{self.where} gives {self.name} twice, with different values. Keep one."


def parsed(text: str | bytes, where: object) -> Any:
    """Return the value, with numbers in their original spelling, or None if the text is not JSON."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        entries = dict(pairs)
        if len(entries) < len(pairs):
            for name, value in pairs:
                if value != entries[name]:
                    raise RepeatedNameError(where, name)
        return entries

    try:
        return json.loads(
            text, parse_int=JsonNumber, parse_float=JsonNumber, object_pairs_hook=without_repeats
        )
    except (ValueError, RecursionError):
        return None


def json_lines_table(table: Path, lines: Iterable[str]) -> Table:
    def entries() -> Iterator[tuple[int, Json]]:
        for number, line in enumerate(lines, 1):
            entry = parsed(line, f"{table}, line {number}")
            if isinstance(entry, dict):
                yield number, entry
            elif line.strip():
                raise MpcacheError(f"{table}, line {number}: JSON Lines needs one whole object on each line.")

    return Table(table, None, entries())


def json_table(table: Path, content: Any) -> Table:
    """Read a whole file's value. An entry's place in the array stands for its line."""
    if content is None:
        raise MpcacheError(f"{table} is not valid JSON. Look for comments, stray commas or a missing end.")
    if is_coco(content):
        content = coco_rows(table, content)
    if isinstance(content, dict):
        arrays = [value for value in content.values() if isinstance(value, list)]
        if any(map(has_image_suffix, content)):
            content = list(map(list, content.items()))
        else:  # an array under some name, or a file of JSON Lines with just one line
            content = arrays[0] if len(arrays) == 1 and _are_all(dict, arrays[0]) else [content]
    if _are_all(list, content) and all(len(pair) == 2 for pair in content):
        content = [{"path": path, "label": label} for path, label in content]
    if not _are_all(dict, content):
        raise NoLabelTableError(f"{table} is not a JSON array of objects that each have a path and a label.")
    if all(
        isinstance(task.get("data"), dict) and _are_all(dict, task.get("annotations", 0)) for task in content
    ):
        content = [task["data"] | _label_studio_answers(table, task) for task in content]
    header = list(dict.fromkeys(key for entry in content for key in entry))
    return Table(table, header, enumerate(content, 1))


def _are_all(kind: type, values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _label_studio_answers(table: Path, task: Json) -> Json:
    """Return a task's answer to each question. Those marked as ground truth outrank the others."""
    kept = [one for one in task["annotations"] if not one.get("was_cancelled") and one.get("result")]
    answers = []
    for annotation in [one for one in kept if one.get("ground_truth")] or kept:
        try:
            values = {part["from_name"]: part["value"] for part in annotation["result"] if "value" in part}
            answers.append({name: _answer(value) for name, value in values.items()})
        except (AttributeError, KeyError, TypeError):
            raise MpcacheError(f"{table}: task {task.get('id')} is not as Label Studio exports it.") from None
    agreed = {}
    for name in dict.fromkeys(name for answer in answers for name in answer):
        first, *others = (answer[name] for answer in answers if name in answer)
        agreed[name] = first if all(other == first for other in others) else None
        if agreed[name] is None:
            log.warning("%s: the annotators of task %s disagree on %s.", table, task.get("id"), name)
    return agreed


def _answer(value: Json) -> Any:
    if value.keys() == {"choices"}:
        return {"choices": sorted(value["choices"])}
    return value.get("number", value.get("rating", value))
