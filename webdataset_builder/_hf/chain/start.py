"""Where a stream's next pass begins. It is shared with the processes of DataLoader workers."""

import os
import traceback
from typing import Any

import numpy as np

from ..._threads import this_worker
from .. import internals
from .states import Beginning

# The places in the shared array. From `_USED` on, each worker has one.
_EPOCH, _LOADS, _IS_READ_BY_WORKERS, _USED = range(4)
_MOST_WORKERS = 1000


class Start:
    """A loaded state, or the `resume` option, holds for the next pass if that is of its epoch."""

    def __init__(self, beginning: Beginning) -> None:
        self._loaded, self._loads, self._asked_epoch = beginning, 0, 0
        self.is_claimed = False
        """Whether a loader or a worker loaded the state, for the pass that it is about to make."""
        self._share(np.zeros(_USED + _MOST_WORKERS, np.int64))
        self._shared[_EPOCH], self._shared[_USED:] = beginning.epoch, not beginning.resumes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._share(self._shared)

    @property
    def epoch(self) -> int:
        return int(self._shared[_EPOCH])

    @property
    def is_read_by_workers(self) -> bool:
        return bool(self._shared[_IS_READ_BY_WORKERS]) and not this_worker()

    @property
    def has_missed_a_state(self) -> bool:
        """Whether one was loaded in the main process, after this worker had copied the stream."""
        number, _ = this_worker() or (0, 1)
        is_unused = not self._own[_USED + number % _MOST_WORKERS]
        return is_unused and bool(self._loads != self._own[_LOADS]) and not self.is_claimed

    def set_epoch(self, epoch: int) -> None:
        self._asked_epoch = epoch
        if epoch != self.epoch:
            self._own[_EPOCH], self._own[_IS_READ_BY_WORKERS] = epoch, False

    def load(self, beginning: Beginning) -> None:
        is_by_loader = _is_called_by_loader()
        if is_by_loader and beginning.epoch < self._asked_epoch:
            # A StatefulDataLoader hands its state on only as a pass begins. So the user may well
            # have set the later epoch after loading, as after a checkpoint at the end of an epoch.
            return
        self._loaded, self._own[_EPOCH] = beginning, beginning.epoch
        self.is_claimed = is_by_loader or bool(this_worker())
        if not this_worker():
            self._loads += 1
            self._own[_LOADS], self._own[_IS_READ_BY_WORKERS:] = self._loads, 0

    def upcoming(self) -> Beginning:
        number, _ = this_worker() or (0, 1)
        is_unused = self.is_claimed or not self._shared[_USED + number % _MOST_WORKERS]
        return self._loaded if is_unused and self._loaded.epoch == self.epoch else self.afresh()

    def afresh(self) -> Beginning:
        return Beginning(self.epoch, resumes=False)

    def note_reader(self) -> None:
        self._own[_IS_READ_BY_WORKERS] = bool(this_worker())

    def use(self) -> Beginning:
        """`upcoming`, for a pass that begins now."""
        number, count = this_worker() or (0, 1)
        if self.has_missed_a_state:
            raise ValueError(
                "The state was loaded after the persistent workers had started, and cannot reach "
                "them. Make a new loader, or load the state of a StatefulDataLoader."
            )
        beginning, self.is_claimed = self.upcoming(), False
        # Together the workers mark all places, in case the next loader has more of them.
        self._own[_USED + number :: count] = True
        self.note_reader()
        return beginning

    @property
    def _own(self) -> Any:
        """The array to write to. Ranks that were forked from one process must not share it."""
        if self._process != os.getpid() and not this_worker():
            self._share(np.array(self._shared.tolist()))
        return self._shared

    def _share(self, array: Any) -> None:
        share = internals.find("iterable_dataset:_maybe_share_with_torch_persistent_workers")
        self._shared, self._process = share(array), os.getpid()


def _is_called_by_loader() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torchdata.stateful_dataloader") for name in modules)
