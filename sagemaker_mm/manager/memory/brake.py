"""Pauses the processes that are growing while the budget decides what must go, since deciding takes time."""

import time

from sagemaker_mm.manager.memory.bookings import Booking, InstanceBooking
from sagemaker_mm.manager.memory.ledger import Ledger

_TOLERATED = 1.02  # of the budget. Below this, any call but a runaway gets the chance to end by itself
_LONGEST_STEP_S = 1  # an eviction may turn out to be waiting for a paused call


class Brake:
    """It acts only between `begin_step` and `release`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._paused: set[Booking] = set()
        self._until = 0.0
        self._spares_the_idle = False

    def begin_step(self, may_evict: bool) -> None:
        """An idle model must be able to run if it is to be evicted."""
        self._until, self._spares_the_idle = time.monotonic() + _LONGEST_STEP_S, may_evict
        self.adjust()

    def release(self) -> None:
        self._until = 0
        self.adjust()

    def adjust(self) -> None:
        ledger = self._ledger
        wanted: set[Booking] = set()
        if time.monotonic() < self._until:
            is_far_over = ledger.used > _TOLERATED * ledger.budget
            growing = (each for each in ledger.instances if each.is_growing) if is_far_over else ledger.growing_runaways
            wanted = {each for each in growing if not self._is_spared(each)}
            wanted |= {each.launcher for each in ledger.instances if each.launcher and each.launcher.is_changing}
        for booking in self._paused - wanted:
            booking.resume()
        for booking in wanted - self._paused:
            booking.pause()
        self._paused = wanted

    def _is_spared(self, booking: InstanceBooking) -> bool:
        return self._spares_the_idle and not (booking.is_loading or booking.activity.is_busy)
