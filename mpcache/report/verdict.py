"""What a model's figures are worth, in sentences: how good, compared with what, and what to do next."""

import math
from typing import NamedTuple

from mpcache.errors import shortlist
from mpcache.runtime.display import HEADLINES, TITLES, metric_text
from mpcache.specs import Json

WIDE_INTERVAL = 0.15
WEAK_RECALL = 0.5
USEFUL_BALANCE = 0.3  # of the way from the baseline's balanced accuracy to a perfect one
NOTABLE_LEAK = 0.02  # the share of the figure that the clean part loses


def best_facts(results: Json) -> Json:
    """What a Verdict needs of a table's best row, whose figures are means over its seeds."""
    split = results["split"]
    best = results["best"]
    if in_turn := results.get("cross_validated"):
        return results | {"metrics": {"val": in_turn["metrics"]}}
    metrics = {split: best["metrics"][split]} if split else {}
    return results | {"metrics": metrics, "intervals": {split: best["interval"]}}


class Verdict(NamedTuple):
    """The headline metric of the reported split. `facts` has the keys of the result of `probe`."""

    facts: Json
    split: str
    metric: str
    noun: str

    @classmethod
    def of(cls, facts: Json, noun: str) -> "Verdict | None":
        if not facts["metrics"]:
            return None
        split = list(facts["metrics"])[-1]
        metric = next(name for name in HEADLINES.values() if name in facts["metrics"][split])
        return cls(facts, split, metric, noun)

    @property
    def beats_baseline(self) -> bool:
        return self._has_one_answer() or self._lead(self.value("metrics"), self.value("baseline")) > 1e-9

    def how_good(self) -> str:
        sentence = f"The {self.split} {TITLES[self.metric]} is {self._text(self.value('metrics'))}"
        if bounds := self.facts["intervals"].get(self.split):
            sentence += f" (95% interval {self._text(bounds[0])} to {self._text(bounds[1])})"
        clean = self.facts["clean"].get(self.split)
        if clean and clean["metrics"]:
            value = self._text(clean["metrics"][self.metric])
            sentence += f", and {value} on the {clean['images']:,} {self.noun} unrelated to the training ones"
        elif clean:
            sentence += f", but all these {self.noun} are related to the training ones"
        return f"{sentence}."

    def compared(self, linear: float | None = None) -> str:
        if self._has_one_answer():
            return f"All these {self.noun} have the same label, so that says nothing of false alarms."
        answer = "the median" if self.metric == "mae" else "the commonest answer"
        baseline = self._text(self.value("baseline"))
        if not self.beats_baseline:
            sentence = (
                f"The model does not beat the baseline of always giving {answer}, which gets {baseline}"
            )
            if self._finds_rare_classes():
                balanced = self.facts["metrics"][self.split]["balanced_accuracy"]
                sentence += f", though it finds rare classes: its balanced accuracy is {balanced:.1%}"
            return f"{sentence}."
        sentence = f"The baseline of always giving {answer} gets {baseline}"
        if self._is_near_baseline():
            sentence += ", which is within that interval"
        return f"{sentence}." if linear is None else f"{sentence}, and a linear probe {self._text(linear)}."

    def sentences(self, linear: float | None = None) -> list[str]:
        """A model that does not beat the baseline is called so first."""
        both = [self.how_good(), self.compared(linear)]
        return both if self.beats_baseline else both[::-1]

    def advice(self, classes: list[Json]) -> str:
        """The most pressing step, given each class's metrics, worst first."""
        noun = self.noun
        clean = self.facts["clean"].get(self.split)
        low, high = self.facts["intervals"].get(self.split) or (0, math.inf)
        judged = [row for row in classes if row.get("images") and not row["few"]]
        weak = [row["class"] for row in judged if row["recall"] < WEAK_RECALL]
        if (not self.beats_baseline or self._is_near_baseline()) and not self._finds_rare_classes():
            return f"Do not ship it: check the labels, add {noun}, or try another backbone."
        if clean and (not clean["metrics"] or self._loss_when_clean(clean) > NOTABLE_LEAK):
            return "Keep each subject in one split, or test on new ones, before you rely on the first figure."
        if weak:
            return f"Add {noun} of {shortlist(weak, 3)}, of which it misses most, and check their labels."
        if self.metric != "mae" and high - low > WIDE_INTERVAL:
            return f"Label more {noun} of other subjects to test on, since the interval is wide."
        if self.split != "test":
            return f"Before you ship it, score it with `mpcache eval` on {noun} that had no part in training."
        return "Look through its mistakes below and, if you can bear those, ship it."

    def value(self, key: str) -> float:
        return self.facts[key][self.split][self.metric]

    def _text(self, value: float) -> str:
        return metric_text(self.metric, value)

    def _lead(self, value: float, other: float) -> float:
        return other - value if self.metric == "mae" else value - other

    def _has_one_answer(self) -> bool:
        return self.value("baseline") == (0 if self.metric == "mae" else 1)

    def _is_near_baseline(self) -> bool:
        bounds = () if self._has_one_answer() else self.facts["intervals"].get(self.split) or ()
        return any(self._lead(bound, self.value("baseline")) <= 0 for bound in bounds)

    def _finds_rare_classes(self) -> bool:
        ours, baseline = (
            self.facts[key][self.split].get("balanced_accuracy") for key in ("metrics", "baseline")
        )
        return ours is not None and ours > baseline + USEFUL_BALANCE * (1 - baseline)

    def _loss_when_clean(self, clean: Json) -> float:
        value = self.value("metrics")
        return self._lead(value, clean["metrics"][self.metric]) / (abs(value) or 1)
