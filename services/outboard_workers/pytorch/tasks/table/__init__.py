"""Models of tables. They need no file: a job builds one for its data set's columns."""

from outboard_workers.pytorch.tasks.table.recipe import defaults
from outboard_workers.pytorch.tasks.table.task import TASKS, TableTask, new_task, open_task

__all__ = ["TASKS", "TableTask", "defaults", "new_task", "open_task"]
