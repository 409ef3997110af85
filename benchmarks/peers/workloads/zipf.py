"""Far more models than fit, called with Zipf popularity. Every server gets the same memory and the same calls."""

import itertools
import math
import random
import statistics
from collections import OrderedDict

from benchmarks.peers import CONNECTIONS, wrk
from benchmarks.peers.servers.base import milliseconds
from benchmarks.peers.servers.sagemaker_mm import (
    SageMakerMM,
    SageMakerMMShared,
    SageMakerMMSharedStore,
    SageMakerMMStore,
)

DRAWS = 4000  # that wrk goes round
FILLED = 0.95  # of its budget, sagemaker-mm gives this much to loads; peers are filled as far


def run(contest):
    """In the memory that holds a tenth of the models in processes of their own. Those that share one all fit in it."""
    _run(contest, SageMakerMM, 10)


def run_tight(contest):
    """In the memory that holds a quarter of them in shared processes."""
    _run(contest, SageMakerMMShared, 4)


def _run(contest, yardstick, one_in):
    models = contest.models.many("mlp", contest.effort.zipf_models)
    popular = models[: len(models) // one_in]
    contest.lineup.close()
    with contest.lineup.fresh(yardstick, SageMakerMMShared.budget_mib) as server:
        server.add(popular)
        budget_mib = math.ceil(server.processes.pss_mib() / FILLED)
    race(contest, models, budget_mib, {yardstick: popular})


def race(contest, models, budget_mib, first_called):
    """Beforehand each kind of our store is called for all the models, or for those that `first_called` gives it."""

    def measure(server, call, resident_count):
        calls = _calls(models)
        for _ in range(contest.effort.rounds):
            times, spent_ms = [], 0
            while spent_ms < 1000 * contest.effort.zipf_s:
                times.append(call(next(calls)))
                spent_ms += times[-1]
            contest.record(server.name, "per_second", 1000 / statistics.mean(times))
            contest.record(server.name, "p99_ms", sorted(times)[math.ceil(0.99 * len(times)) - 1])
            contest.record(server.name, "resident", resident_count())
            contest.record(server.name, "total_mib", server.processes.pss_mib())
        contest.record(server.name, "budget_mib", budget_mib)
        if resident_count() == len(models):  # wrk cannot load and unload for a peer
            for _ in range(contest.effort.rounds):
                for key, connections in ("one_connection_per_second", 1), ("many_callers_per_second", CONNECTIONS):
                    outcome = wrk.run(server, list(itertools.islice(calls, DRAWS)), connections, contest.effort.zipf_s)
                    contest.record(server.name, key, outcome.per_second)

    def measure_peer(server):
        lru = ClientSideLRU(server, models, FILLED * budget_mib)
        measure(server, lru.call, lambda: len(server.loaded))

    for kind, as_a_store in (SageMakerMM, SageMakerMMStore), (SageMakerMMShared, SageMakerMMSharedStore):
        if kind in contest.entrants:
            contest.entrants.remove(kind)
            with contest.attempt(kind.name), contest.lineup.fresh(as_a_store, budget_mib, staged=models) as server:
                for model in reversed(first_called.get(kind, models)):
                    server.call(model)
                measure(server, server.call, server.resident_count)
    contest.each_alone(measure_peer)


def _calls(models):
    """The model of rank n is called 1/n as often as the first."""
    chance, weights = random.Random(0), list(itertools.accumulate(1 / rank for rank in range(1, len(models) + 1)))
    while True:
        yield chance.choices(models, cum_weights=weights)[0]


class ClientSideLRU:
    """Starts with the most popular models, as many as just pass the limit."""

    def __init__(self, server, models, limit_mib):
        self._server, self._oldest_first = server, OrderedDict()
        for count, model in enumerate(models, 1):
            server.add([model])
            self._oldest_first[model.name] = model
            self._oldest_first.move_to_end(model.name, last=False)
            is_due = count < 100 or count % 20 == 0  # a reading takes as long as a cheap load
            if is_due and server.processes.pss_mib() >= limit_mib:
                break

    def call(self, model):
        """Milliseconds, with those of any eviction and load."""
        if model.name in self._oldest_first:
            self._oldest_first.move_to_end(model.name)
            return self._server.call(model)
        _, evicted = self._oldest_first.popitem(last=False)
        self._oldest_first[model.name] = model
        return milliseconds(self._server.unload, evicted) + self._server.load_and_call(model)
