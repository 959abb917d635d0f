"""The `resume` option: from the states that users save to those of our streams inside them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..._stream.saved_states import SavedWorker
from .states import inlet_states

# The steps that count rows or passes, by the key under which their state keeps that count.
_COUNTING_STEPS = {
    "skipped": "`skip`",
    "taken": "`take`",
    "repeat_index": "`repeat()`",
    "stepped": "a `split_dataset_by_node` that takes every n-th row",
}


def saved_workers(states: Sequence[Mapping[str, Any]] | None) -> list[list[SavedWorker]]:
    """The workers of each process."""
    processes = []
    for number, state in enumerate(states or ()):
        if state.get("_steps_since_snapshot"):
            raise ValueError(
                f"resume[{number}] was saved between two snapshots of its workers, so its last "
                "batches would come again. Leave `snapshot_every_n_steps` at 1, or save at a "
                "multiple of it."
            )
        processes.append(list(map(_worker, _dataset_states(state))))
        if not processes[-1]:
            raise ValueError(
                f"resume[{number}] is not the `state_dict()` of a stream or of a StatefulDataLoader"
            )
    return processes


def _dataset_states(state: Any) -> Iterator[Mapping[str, Any]]:
    """A loader's state holds that of its dataset, or one for each of its workers."""
    if isinstance(state, Mapping) and state.keys() >= {"examples_iterable", "epoch"}:
        yield state
    elif isinstance(state, Mapping):
        for key in sorted(state, key=lambda key: (len(str(key)), str(key))):
            yield from _dataset_states(state[key])


def _worker(state: Mapping[str, Any]) -> SavedWorker:
    chain = state["examples_iterable"]
    if step := next(_counting_steps(chain), None):
        raise ValueError(
            f"resume holds a stream that went through {step}, which would count anew and so pick "
            "other rows. Resume it with load_state_dict, on the same number of ranks and workers."
        )
    return SavedWorker(state["epoch"], inlet_states(chain) if chain else [None])


def _counting_steps(state: Any) -> Iterator[str]:
    """The steps in a chain's state that count the rows of our streams."""
    if isinstance(state, dict):
        if "version" in state:  # This is a stream's own state, below all steps.
            return
        for key, step in _COUNTING_STEPS.items():
            if key in state and inlet_states(state.get("examples_iterable")):
                yield step
    for below in state.values() if isinstance(state, dict) else state or ():
        if isinstance(below, dict | list):
            yield from _counting_steps(below)
