"""The measures that servers are compared on, grouped as the tables and plots show them."""

from typing import NamedTuple


class Measure(NamedTuple):
    title: str
    unit: str
    workload: str
    key: str
    is_plotted: bool = True


KINDS = {
    "mlp": "ONNX",
    "torchscript": "TorchScript",
    "savedmodel": "SavedModel",
    "savedmodel-script": "SavedModel with `inference.py`",
    "pt2": "`.pt2`",
    "torch-script": "Torch with `model_fn`",
    "sklearn-script": "scikit-learn with `model_fn`",
    "xgboost-script": "XGBoost with `model_fn`",
}

GROUPS = {
    "kinds": [
        Measure(f"{title}, {what}", unit, f"kind-{family}", key)
        for family, title in KINDS.items()
        for what, unit, key in [("load to first answer", "ms", "first_answer_ms"), ("memory", "MiB", "mib_per_model")]
    ],
    "fleet": [
        Measure("Mixed fleet, calls", "requests/s", "fleet", "per_second"),
        Measure("Mixed fleet, resident", "models", "fleet", "resident", is_plotted=False),
        Measure("Mixed fleet, memory used", "MiB", "fleet", "total_mib", is_plotted=False),
    ],
    "cold-start": [
        Measure("Load to first answer, ONNX", "ms", "cold-onnx", "first_answer_ms"),
        Measure("Load to first answer, TorchScript", "ms", "cold-torchscript", "first_answer_ms"),
    ],
    "memory": [
        Measure("Memory per small ONNX model", "MiB", "mlp-memory", "mib_per_model"),
        Measure("Memory per further MiniLM variant", "MiB", "minilm-memory", "mib_per_model"),
    ],
    "throughput": [
        Measure("MLP", "requests/s", "mlp", "per_second"),
        Measure("MLP, batching", "requests/s", "mlp", "batched_per_second"),
        Measure("MLP, spread over models", "requests/s", "mlp", "spread_per_second"),
        Measure("ResNet-18 on a JPEG", "requests/s", "resnet", "per_second"),
        Measure("MiniLM", "requests/s", "minilm", "per_second"),
        Measure("MiniLM, batching", "requests/s", "minilm", "batched_per_second"),
    ],
    "latency": [
        Measure("MLP, median latency", "ms", "mlp", "median_ms"),
        Measure("MLP, median latency, batching", "ms", "mlp", "batched_median_ms"),
    ],
    "zipf": [
        Measure("Zipf, calls", "requests/s", "zipf", "per_second"),
        Measure("Zipf, 99th percentile", "ms", "zipf", "p99_ms"),
        Measure("Zipf, resident", "models", "zipf", "resident", is_plotted=False),
        Measure("Zipf, one connection", "requests/s", "zipf", "one_connection_per_second", is_plotted=False),
        Measure("Zipf, 32 connections", "requests/s", "zipf", "many_callers_per_second", is_plotted=False),
        Measure("Zipf, memory used", "MiB", "zipf", "total_mib", is_plotted=False),
        Measure("Zipf, budget", "MiB", "zipf", "budget_mib", is_plotted=False),
    ],
    "shared": [
        Measure("Sharing: load to first answer, ONNX", "ms", "shared-onnx", "first_answer_ms"),
        Measure("Sharing: memory per small ONNX model", "MiB", "shared-onnx", "mib_per_model"),
        Measure("Sharing: returned by unloads, ONNX", "%", "shared-onnx", "returned_percent", is_plotted=False),
        Measure("Sharing: load to first answer, SavedModel", "ms", "shared-savedmodel", "first_answer_ms", False),
        Measure("Sharing: memory per SavedModel", "MiB", "shared-savedmodel", "mib_per_model", False),
        Measure("Sharing: returned by unloads, SavedModel", "%", "shared-savedmodel", "returned_percent", False),
        Measure("Sharing: Zipf with evictions, calls", "requests/s", "shared-zipf", "per_second"),
        Measure("Sharing: Zipf with evictions, 99th percentile", "ms", "shared-zipf", "p99_ms"),
        Measure("Sharing: Zipf with evictions, resident", "models", "shared-zipf", "resident", False),
        Measure("Sharing: Zipf with evictions, memory used", "MiB", "shared-zipf", "total_mib", False),
        Measure("Sharing: first answer after a kill", "ms", "shared-resident", "after_a_kill_ms", False),
        Measure("Sharing: its neighbours' first answers", "ms", "shared-resident", "later_after_a_kill_ms", False),
    ],
}


def figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
