"""What a process of its own costs for each kind of model, and all the kinds together under one budget."""

import dataclasses
import random

from benchmarks.peers import OURS, PLAIN
from benchmarks.peers.measures import KINDS
from benchmarks.peers.workloads import zipf

FLEET_BUDGET_MIB = 3072


def run_one(family, contest):
    effort = contest.effort
    first, *unseen = contest.models.many(family, effort.models_of_a_kind)
    others, for_turns = unseen[: effort.loads_of_a_kind], unseen[effort.loads_of_a_kind :]

    def grow(server):
        server.add([first])
        server.processes.settle()
        for model in others[:1] if server.name == PLAIN else others:  # each of those takes seconds
            before = server.processes.pss_mib()
            contest.record(server.name, "first_answer_ms", server.load_and_call(model))
            server.processes.settle()
            contest.record(server.name, "mib_per_model", server.processes.pss_mib() - before)
        if server.name == OURS and family != "mlp":
            _take_turns_with_onnx(contest, server, for_turns)

    contest.each_alone(grow)


def _take_turns_with_onnx(contest, server, models):
    """The machine's speed drifts too much for a ratio of two workloads."""
    first, *yardsticks = contest.models.many("mlp", 1 + len(models))
    server.add([first])
    for pair in zip(models, yardsticks, strict=True):
        for measure, model in zip(("in_turns_ms", "onnx_in_turns_ms"), pair, strict=True):
            server.processes.settle()
            contest.record(server.name, measure, server.load_and_call(model))


def run_fleet(contest):
    originals = [model for family in KINDS for model in contest.models.many(family, 1 + contest.effort.loads_of_a_kind)]
    originals += contest.models.many("minilm", 1 + contest.effort.rounds)
    models = [
        dataclasses.replace(model, name=f"{model.name}_{copy}")
        for model in originals
        for copy in range(contest.effort.fleet_copies)
    ]
    random.Random(0).shuffle(models)
    contest.lineup.close()
    zipf.race(contest, models, FLEET_BUDGET_MIB, {})
