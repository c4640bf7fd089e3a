"""What a model predicts: one class, several labels, or numbers. This package needs no torch."""

from mpcache.tasks.kinds import Classification, Multilabel, Regression
from mpcache.tasks.task import Task

CLASSIFICATION = Classification()
MULTILABEL = Multilabel()
REGRESSION = Regression()
TASKS: dict[str, Task] = {task.name: task for task in (CLASSIFICATION, MULTILABEL, REGRESSION)}
