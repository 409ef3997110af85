"""The targets, each a ratio of two medians or a median against a limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from benchmarks.peers import AS_TRITON, DIRECT, OURS, PLAIN, SHARED
from benchmarks.peers.effort import FULL
from benchmarks.peers.measures import KINDS
from benchmarks.peers.servers import SERVERS

PEERS = [name for name in SERVERS if name not in (OURS, SHARED, AS_TRITON, PLAIN)]
ISOLATING_PEERS = [name for name in PEERS if SERVERS[name].isolates_models]


class Outcome(NamedTuple):
    ours: list[float]
    rival_name: str
    rival: list[float]
    ratio: float
    caveats: list[str]


@dataclass(frozen=True)
class Target:
    """Ours divided by the best rival's is to be at least, or at most, `bound`."""

    title: str
    workload: str
    measure: str
    unit: str
    bound: float
    rivals: Sequence[str] = ()
    own_measure: str | None = None  # the rival is another of our own figures
    own_name: str = "with few models"
    limit: float | None = None  # the rival is this number
    entrant: str = OURS

    @property
    def more_is_better(self):
        return self.measure.endswith("per_second")

    def is_met(self, outcome):
        return outcome.ratio >= self.bound if self.more_is_better else outcome.ratio <= self.bound

    def outcome(self, results):
        """None if either side has not been measured."""
        samples = results.samples(self.workload, self.measure)
        if self.entrant not in samples or not (rivals := self._rival_samples(results, samples)):
            return None
        best = (max if self.more_is_better else min)(rivals, key=lambda name: median(rivals[name]))
        if median(rivals[best]) <= 0:  # a JVM gave back more memory than the model took
            return None
        ratio = median(samples[self.entrant]) / median(rivals[best])
        return Outcome(samples[self.entrant], best, rivals[best], ratio, self._caveats(results, samples, best))

    def _rival_samples(self, results, samples):
        if self.limit:
            return {"limit": [self.limit]}
        if self.own_measure:
            return {self.own_name: results.samples(self.workload, self.own_measure)[self.entrant]}
        return {name: samples[name] for name in self.rivals if name in samples}

    def _caveats(self, results, samples, best):
        entries, caveats = results.workloads[self.workload], []
        if absent := [name for name in self.rivals if name not in samples]:
            caveats.append(f"without {', '.join(absent)}")
        if best in entries and entries[best]["run"] != entries[self.entrant]["run"]:
            caveats.append("from different runs")
        return caveats


_LOAD = "Load to first answer"
_MANY = f"{FULL.resident_models:,} models"
_RATE = "requests/s"
_ONE_PROCESS = [name for name in PEERS if name not in ISOLATING_PEERS]
_VERY_MANY = f"{FULL.shared_resident_models:,} models"


def _shared(title, *arguments, **options):
    return Target(f"Shared processes. {title}", *arguments, entrant=SHARED, **options)


def _as_triton(title, *arguments):
    return Target(f"Triton's model.py. {title}", *arguments, ["triton"], entrant=AS_TRITON)


def _kind(family, times_onnx, most_mib):
    title, workload = KINDS[family], f"kind-{family}"
    return [
        Target(f"{title}: load", workload, "in_turns_ms", "ms", times_onnx, (), "onnx_in_turns_ms", "ONNX"),
        Target(f"{title}: memory", workload, "mib_per_model", "MiB", 1, limit=most_mib),
    ]


TARGETS = [
    Target(f"{_LOAD}, ONNX", "cold-onnx", "first_answer_ms", "ms", 1 / 2, ["mlserver"]),
    Target(f"{_LOAD}, ONNX", "cold-onnx", "first_answer_ms", "ms", 1 / 10, ["mms"]),
    Target(f"{_LOAD}, TorchScript", "cold-torchscript", "first_answer_ms", "ms", 1 / 20, ["torchserve"]),
    Target("Memory per small ONNX model", "mlp-memory", "mib_per_model", "MiB", 1 / 8, ISOLATING_PEERS),
    Target("Memory per further MiniLM variant", "minilm-memory", "mib_per_model", "MiB", 1 / 6, PEERS),
    Target("MLP, 32 connections", "mlp", "per_second", _RATE, 1, PEERS),
    Target("MLP, 32 connections, batching", "mlp", "batched_per_second", _RATE, 1, PEERS),
    Target(f"MLP, 32 connections, {FULL.spread_models} models", "mlp", "spread_per_second", _RATE, 1, PEERS),
    Target("MLP, median latency", "mlp", "median_ms", "ms", 1, PEERS),
    Target("MLP, median latency, batching", "mlp", "batched_median_ms", "ms", 1, PEERS),
    Target("MiniLM, 32 connections", "minilm", "per_second", _RATE, 1, PEERS),
    Target("MiniLM, 32 connections", "minilm", "per_second", _RATE, 0.95, [DIRECT]),
    Target("MiniLM, 32 connections, batching", "minilm", "batched_per_second", _RATE, 1, PEERS),
    Target("MiniLM, 32 connections, batching", "minilm", "batched_per_second", _RATE, 0.95, [DIRECT]),
    Target(f"{_MANY}: memory", "resident", "total_mib", "MiB", 1, limit=5 * 1024),
    Target(f"{_MANY}: idle CPU", "resident", "idle_cpu_percent", "% of a core", 1, limit=2),
    Target(f"{_MANY}: load", "resident", "many_first_answer_ms", "ms", 1.5, own_measure="few_first_answer_ms"),
    Target(f"{_MANY}: call", "resident", "many_call_ms", "ms", 1.5, own_measure="few_call_ms"),
    Target(f"{_MANY}: `GET /models`", "resident", "many_listing_ms", "ms", 1.5, own_measure="few_listing_ms"),
    *_kind("torchscript", 1.5, 5.6),
    *_kind("savedmodel", 5, 12),
    *_kind("savedmodel-script", 6, 16),
    *_kind("pt2", 5, 10),
    *_kind("torch-script", 3, 8),
    *_kind("sklearn-script", 3, 7),
    *_kind("xgboost-script", 3, 7),
    _as_triton(_LOAD, "cold-onnx", "first_answer_ms", "ms", 1 / 10),
    _as_triton("Memory per model", "mlp-memory", "mib_per_model", "MiB", 1 / 4),
    _as_triton("MLP, 32 connections", "mlp", "per_second", _RATE, 1),
    _shared("Memory per small ONNX model", "shared-onnx", "mib_per_model", "MiB", 1, limit=0.25),
    _shared("Memory per SavedModel", "shared-savedmodel", "mib_per_model", "MiB", 1, limit=1),
    _shared(f"{_LOAD}, ONNX", "shared-onnx", "first_answer_ms", "ms", 1, _ONE_PROCESS),
    _shared("Zipf", "zipf", "per_second", _RATE, 2, _ONE_PROCESS),
    _shared("Zipf, one connection", "zipf", "one_connection_per_second", _RATE, 2, _ONE_PROCESS),
    _shared("Zipf, 32 connections", "zipf", "many_callers_per_second", _RATE, 2, _ONE_PROCESS),
    _shared("Zipf, with evictions", "shared-zipf", "per_second", _RATE, 2, _ONE_PROCESS),
    _shared(f"{_VERY_MANY}: memory", "shared-resident", "total_mib", "MiB", 1, limit=3 * 1024),
    _shared(f"{_VERY_MANY}: idle CPU", "shared-resident", "idle_cpu_percent", "% of a core", 1, limit=2),
    *(
        _shared(f"{_VERY_MANY}: {what}", "shared-resident", f"many_{key}", "ms", 1.5, own_measure=f"few_{key}")
        for what, key in (("load", "first_answer_ms"), ("call", "call_ms"), ("`GET /models`", "listing_ms"))
    ),
]
