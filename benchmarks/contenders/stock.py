"""The builder that ships in `datasets`."""

from benchmarks.contenders.pipelines import Pipelines, load_dataset

TASKS = Pipelines(load_dataset)
