"""What one process and its descendants use.

An exact reading walks a process's page tables, and takes milliseconds. Between readings a booking follows the growth
of its anonymous memory, which the kernel counts for free.
"""

import asyncio
import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from sagemaker_mm.errors import NoRoom
from sagemaker_mm.frameworks import FRAMEWORKS
from sagemaker_mm.specs.model import ModelSpec
from sagemaker_mm.system.linux import anonymous_and_mapped_bytes, children_of, family_of, mapped_spans
from sagemaker_mm.wire.activity import Activity

NOTABLE_GROWTH = 2**20  # less is noise, and nobody is blamed for it
_STILL_GROWING_S, _LATELY_S = 0.3, 10
_WORTH_A_READING = 24 * 2**20  # more than a forked process maps again of its libraries


class Reading(NamedTuple):
    """An exact reading, in bytes."""

    proportional: int  # shared pages are split between those that map them
    own: int  # what would be freed with it
    anonymous: int
    mapped: int  # its resident pages of files and of shared memory


def _read_exactly(pids: list[int]) -> Reading:
    proportional = private = 0
    # Counted first, so that pages which arrive during the walk show as unread, and are not taken to have been seen.
    anonymous, mapped = anonymous_and_mapped_bytes(pids)
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            info = psutil.Process(pid).memory_full_info()
            proportional, private = proportional + info.pss, private + info.uss
    # What a family shares among itself is private to none of its members.
    return Reading(proportional, private if len(pids) == 1 else proportional, anonymous, mapped)


def _signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class Booking:
    """The memory that the ledger holds one process and its descendants to."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self.has_children = False
        self.adopted: list[int] = []  # descendants that have become the manager's children
        self.is_changing = True  # it is to be sampled at every tick
        self.reserved = 0
        self.own = 0
        self.share = 0  # of pages that others map too, as of the last survey of all bookings
        self.anonymous = self.mapped = 0
        self.unread = 0  # mapped since the last exact reading. Only another can tell whether that is new to the tree
        self._mapped_at_survey = 0
        self._settled = Reading(0, 0, 0, 0)
        self._risen = 0  # bytes, since it last grew notably
        self._grew_at = self._resumed_at = -math.inf
        self._recent_growth = 0
        self._paused: list[int] = []

    @property
    def used(self) -> int:
        return self.own + self.share

    @property
    def growth(self) -> int:
        """Unlike its proportional size, this does not rise when a neighbour goes."""
        then = self._settled
        anonymous = self.anonymous - then.anonymous
        return max(0, anonymous, min(anonymous + self.mapped - then.mapped, self.own - then.own))

    @property
    def is_growing(self) -> bool:
        return bool(self._paused) or time.monotonic() < self._grew_at + _STILL_GROWING_S

    @property
    def is_braked(self) -> bool:
        """Or just was, since the news that a process runs again comes late."""
        return bool(self._paused) or time.monotonic() < self._resumed_at + _STILL_GROWING_S

    @property
    def recent_growth(self) -> int:
        """The most that its calls have taken, if any has in the last few seconds."""
        return self._recent_growth if time.monotonic() < self._grew_at + _LATELY_S else 0

    @property
    def is_worth_reading(self) -> bool:
        return self.unread > _WORTH_A_READING

    @property
    def unsurveyed(self) -> int:
        """What it may have added unseen: pages that two newcomers share are the own of neither."""
        added = self.mapped - self._mapped_at_survey
        return added if added > _WORTH_A_READING else 0

    def settle(self) -> None:
        """Growth is counted from here."""
        self._settled = Reading(self.used, self.own, self.anonymous, self.mapped)
        self._risen, self._grew_at = 0, -math.inf

    def pids(self) -> list[int]:
        leaders = [self.pid] if self.pid else []
        families = [*(leaders if self.has_children else ()), *self.adopted]
        return list(dict.fromkeys([*leaders, *(member for leader in families for member in family_of(leader))]))

    def attach(self, pid: int) -> None:
        """What a forked process starts with is its launcher's."""
        self.pid = pid
        self.anonymous, self.mapped = anonymous_and_mapped_bytes([pid])
        self._mapped_at_survey = self.mapped

    def read(self) -> Reading:
        """Slow, but safe on any thread."""
        return _read_exactly(self.pids())

    def sample(self) -> None:
        with contextlib.suppress(OSError):  # out of descriptors, for now
            anonymous, mapped = anonymous_and_mapped_bytes(self.pids())
            self.own = max(0, self.own + anonymous - self.anonymous)
            self.unread += mapped - self.mapped
            self._risen = max(0, self._risen + anonymous - self.anonymous)
            self.anonymous, self.mapped = anonymous, mapped
            if self._risen > NOTABLE_GROWTH:
                self._recent_growth = max(self.recent_growth, self.growth)
                self._risen, self._grew_at = 0, time.monotonic()

    def correct(self, reading: Reading, surveyed: bool) -> None:
        _, self.own, self.anonymous, self.mapped = reading
        self.unread = 0
        if surveyed:
            self.share, self._mapped_at_survey = reading.proportional - reading.own, reading.mapped

    def pause(self) -> None:
        self._paused = self.pids()
        _signal_all(self._paused, signal.SIGSTOP)

    def resume(self) -> None:
        _signal_all(self._paused, signal.SIGCONT)
        self._paused = []
        self._grew_at = self._resumed_at = time.monotonic()


class ServerBooking(Booking):
    """The manager, the front end and whatever else is nobody's. Only the front end's growth will pass."""

    def __init__(self) -> None:
        super().__init__()
        self.pid = os.getpid()
        self._managers = self._managers_when_settled = 0  # anonymous bytes, which go up with the number of models

    @property
    def growth(self) -> int:
        return max(0, super().growth - (self._managers - self._managers_when_settled))

    def settle(self) -> None:
        super().settle()
        self._managers_when_settled = self._managers

    def sample(self) -> None:
        super().sample()
        self._sample_the_manager()

    def correct(self, reading: Reading, surveyed: bool) -> None:
        super().correct(reading, surveyed)
        self._sample_the_manager()

    def _sample_the_manager(self) -> None:
        with contextlib.suppress(OSError):
            self._managers = anonymous_and_mapped_bytes([os.getpid()])[0]


class LauncherBooking(Booking):
    """A fork turns its own pages into shared ones, which only a survey books. So only a survey may take them off."""

    def pids(self) -> list[int]:
        return [self.pid] if self.pid else []

    def read(self) -> Reading:
        """Forks that have no booking yet hold a share of its pages. A sample would count those pages again for each."""
        reading, forks = super().read(), [*self.adopted, *children_of(self.pid or 0)]
        return reading._replace(proportional=reading.proportional + _read_exactly(forks).proportional)

    def sample(self) -> None:
        """Its libraries are taken to be new to the tree, since they come faster than exact readings could follow."""
        mapped = self.mapped
        super().sample()
        self.own += max(0, self.mapped - mapped)

    def correct(self, reading: Reading, surveyed: bool) -> None:
        super().correct(reading if surveyed else reading._replace(own=max(self.own, reading.own)), surveyed)


class InstanceBooking(Booking):
    """An instance's, which is admitted before its process exists and may be stopped for growing."""

    is_a_tenant = False  # of a shared host, whose booking stands for it once it has loaded
    estimate = 0  # if it is known better than by the size of a process

    def __init__(self, name: str, spec: ModelSpec, activity: Activity) -> None:
        super().__init__()
        self.name = name
        self.fingerprint = spec.fingerprint
        self.file_bytes = spec.size_bytes
        self.declared = (spec.config.memory_mb or 0) * 2**20
        self.instances = spec.config.instances
        self.may_prepare_weights = FRAMEWORKS[spec.framework].prepares_weights_in_a_child and spec.code is None
        self.activity = activity
        self.is_loading = True
        self.has_all_it_needs = False  # it waits for no memory, port or GPU
        self.missing_launcher: object = None  # the key of one that it expects to start
        self.launcher: Booking | None = None  # one that had to be started or extended for it
        self.stop: Callable[[NoRoom], None] = lambda verdict: None
        self.closed = asyncio.Event()

    @property
    def load_size(self) -> int:
        return self.used + (self.launcher.used if self.launcher else 0)

    def finish_loading(self) -> None:
        self.is_loading, self.launcher = False, None
        self.settle()

    def largest_allocation(self) -> int:
        """It shows whole in the address space before its first page is written."""
        with contextlib.suppress(OSError):
            return max((end - start for start, end in mapped_spans(rb"rw-p 0+ 00:00 0", self.pid or 0)), default=0)
        return 0

    def end_preparation(self) -> bool:
        """Preparing weights for sharing takes several times their size, in a child. Without it, they load plainly."""
        children = self.pids()[1:] if self.may_prepare_weights else []
        _signal_all(children, signal.SIGKILL)
        return bool(children)
