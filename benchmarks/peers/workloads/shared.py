"""Models in shared processes, beside the peers that also hold many in one."""

import dataclasses
import itertools
import json
import os
import signal
import statistics
import time

from benchmarks.peers import SHARED
from benchmarks.peers.client import Request
from benchmarks.peers.servers.base import milliseconds
from benchmarks.peers.servers.sagemaker_mm import SageMakerMMShared
from benchmarks.peers.workloads.resident import LOADS, compare_timings

FEW = 100


def copies(contest, family, originals, count):
    """Models in a shared process do not share weights, so a copy costs what another model would."""
    models = itertools.cycle(contest.models.many(family, min(originals, count)))
    return [dataclasses.replace(next(models), name=f"{family}_{number}") for number in range(count)]


def run_onnx(contest):
    _run(contest, "mlp", contest.effort.zipf_models, contest.effort.shared_onnx_step)


def run_savedmodel(contest):
    _run(contest, "savedmodel", 2, contest.effort.shared_savedmodel_step)


def _run(contest, family, originals, step):
    """Each server grows by itself, for its memory. Then they take turns to load, so that they meet the same machine."""
    first, *models = copies(contest, family, originals, 1 + step * contest.effort.rounds)

    def grow(server):
        server.add([first])
        before = server.processes.pss_mib()
        server.add(models)
        server.processes.settle()
        full = server.processes.pss_mib()
        contest.record(server.name, "mib_per_model", (full - before) / len(models))
        for model in models:
            server.unload(model)
        time.sleep(contest.effort.idle_s)
        contest.record(server.name, "returned_percent", 100 * (full - server.processes.pss_mib()) / (full - before))

    def load(server, model):
        contest.record(server.name, "first_answer_ms", server.load_and_call(model))

    contest.each_alone(grow)
    with contest.serving([first]):
        for model in models[:step]:
            contest.each(load, model)


def run_resident(contest):
    effort = contest.effort
    models = copies(contest, "mlp", effort.zipf_models, effort.shared_resident_models + LOADS)
    spare, many = models[:LOADS], models[LOADS:]

    def compare(crowded):
        contest.record(SHARED, "fill_s", milliseconds(crowded.add, many) / 1000)
        crowded.processes.settle()
        contest.record(SHARED, "models", len(many))
        for _ in range(effort.rounds):
            contest.record(SHARED, "idle_cpu_percent", 100 * crowded.processes.busy_fraction(effort.idle_s))
        contest.record(SHARED, "total_mib", crowded.processes.pss_mib())
        with contest.lineup.fresh(SageMakerMMShared) as roomy:
            roomy.add(many[:FEW])
            compare_timings(contest, (roomy, many[:FEW]), (crowded, many), spare)
        for _ in range(effort.rounds):
            _kill_and_call(contest, crowded, many)

    contest.each_alone(compare)


def _kill_and_call(contest, server, models):
    """Every answer is checked. The models that were loaded last are those that the killed process is likely to hold."""
    pids = {}
    for model in models[-FEW:]:
        description = json.loads(server.client.send(Request(f"/models/{model.name}", method="GET")))
        for instance in description["instances"]:
            pids.setdefault(instance["pid"], []).append(model)
    pid, victims = max(pids.items(), key=lambda pair: len(pair[1]))
    os.kill(pid, signal.SIGKILL)
    first, *others = map(server.call, victims)
    contest.record(SHARED, "after_a_kill_ms", first)
    contest.record(SHARED, "later_after_a_kill_ms", statistics.median(others))
    server.processes.settle(patience_s=10)
