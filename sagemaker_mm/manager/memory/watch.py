"""Keeps the ledger up to date, at a cost that follows how busy the models are."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from sagemaker_mm.manager.memory.bookings import Booking, InstanceBooking
from sagemaker_mm.manager.memory.ledger import Ledger
from sagemaker_mm.system.waiting import in_background

_URGENT_TICK_S, _BUSY_TICK_S, _IDLE_TICK_S = 0.01, 0.04, 0.1
_MOST_OF_THE_BUDGET, _FASTEST_BYTES_PER_S = 1.1, 8 * 2**30  # the latter as huge pages are filled
_IDLE_SAMPLES_PER_TICK = 8  # a thread may grow between calls
_IDLE_BOOKINGS_PER_S = 3000  # a tick adds up every booking, so a quiet server with many skips some ticks
_SURVEY_SHARE_OF_TIME, _URGENT_SURVEY_SHARE_OF_TIME = 0.02, 0.25


class Watch:
    """Samples the bookings that are loading or working at every tick, and the idle ones in rotation."""

    def __init__(self, ledger: Ledger, has_any_worked: Callable[[], bool], after_tick: Callable[[], object]) -> None:
        self._ledger = ledger
        self._has_any_worked = has_any_worked
        self._after_tick = after_tick
        self._reading: asyncio.Task[None] | None = None
        self._rota: deque[Booking] = deque()
        self._growing: list[Booking] = []
        self._safe_for_s = _IDLE_TICK_S
        self._last_tick = 0.0

    async def run(self) -> None:
        ledger, survey, is_active, seen = self._ledger, None, True, None
        while True:
            has_any_worked, population = self._has_any_worked(), (len(ledger.bookings), ledger.closings)
            is_quiet = not (is_active or has_any_worked or population != seen)
            if not is_quiet or time.monotonic() >= self._last_tick + len(ledger.bookings) / _IDLE_BOOKINGS_PER_S:
                is_active, seen = self._tick(has_any_worked), population
                self._after_tick()
            is_urgent = self._is_urgent()
            if ledger.is_stale and self._is_a_survey_due(is_urgent) and (survey is None or survey.done()):
                survey = in_background(ledger.survey())
            usual_s = min(self._safe_for_s, _BUSY_TICK_S if is_active else _IDLE_TICK_S)
            await asyncio.sleep(_URGENT_TICK_S if is_urgent else max(_URGENT_TICK_S, usual_s))

    def _is_a_survey_due(self, is_urgent: bool) -> bool:
        """Only a survey sees the pages that forked processes have copied, which add up to a few percent."""
        share = _URGENT_SURVEY_SHARE_OF_TIME if is_urgent else _SURVEY_SHARE_OF_TIME
        return time.monotonic() > self._ledger.survey_ended + max(1, self._ledger.survey_took_s / share)

    def _is_urgent(self) -> bool:
        """Whether those that are growing would pass the budget by growing as much again."""
        grown = sum(min(each.own, each.growth) for each in self._growing)
        return grown > 0 and self._ledger.excess + grown > 0

    def _tick(self, has_any_worked: bool) -> bool:
        """Whether anything is loading or working."""
        ledger, since, self._last_tick = self._ledger, self._last_tick, time.monotonic()
        if not self._rota:
            self._rota += ledger.bookings
        due = {self._rota.popleft() for _ in range(min(len(self._rota), _IDLE_SAMPLES_PER_TICK))}
        changing = [each for each in ledger.bookings if each.is_changing and each is not ledger.server]
        changing += [each for each in self._growing if each in ledger.bookings]
        if has_any_worked:
            changing += [each for each in ledger.instances if each.activity.last_used >= since]
        ledger.is_stale |= bool(changing)
        sampled = {*changing, *due, *([ledger.server] if changing else ())}
        for booking in sampled:
            if booking in ledger.bookings:
                booking.sample()
                ledger.is_stale |= booking.is_growing
        self._growing = [each for each in sampled if each is not ledger.server and each.is_growing]
        self._safe_for_s = (_MOST_OF_THE_BUDGET * ledger.budget - ledger.used) / _FASTEST_BYTES_PER_S
        unread = [each for each in sampled if each.is_worth_reading and each is not ledger.server]
        if unread and (self._reading is None or self._reading.done()):
            self._reading = in_background(ledger.read(unread))
        instances = (each for each in changing if isinstance(each, InstanceBooking))
        if loaded := [each for each in instances if each.is_changing and not each.is_loading]:
            for booking in loaded:
                booking.is_changing = False
            in_background(self._settle(loaded))
        return bool(changing)

    async def _settle(self, loaded: list[InstanceBooking]) -> None:
        try:
            await self._ledger.read(loaded)
        finally:
            for booking in loaded:
                booking.reserved = 0
        for booking in loaded:
            if booking.own and not booking.closed.is_set():  # a process that has just ended reads as nothing
                self._ledger.remember(booking, booking.own)
