"""How long and how often to measure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    rounds: int
    close_rounds: int  # where the servers come so near each other that three would not tell them apart
    jvm_warm_up_s: int
    warm_up_s: float
    mlp_s: int
    large_model_s: float
    onnx_loads: int
    loads_of_a_kind: int
    turns_with_onnx: int
    models_per_memory_step: int
    spread_models: int
    resident_models: int
    idle_s: float
    zipf_models: int
    zipf_s: float
    fleet_copies: int
    shared_onnx_step: int
    shared_savedmodel_step: int
    shared_resident_models: int

    @property
    def models_of_a_kind(self):
        return 1 + self.loads_of_a_kind + self.turns_with_onnx


FULL = Effort(
    rounds=3,
    close_rounds=5,
    jvm_warm_up_s=45,
    warm_up_s=0.7,
    mlp_s=2,
    large_model_s=2,
    onnx_loads=7,
    loads_of_a_kind=5,
    turns_with_onnx=15,
    models_per_memory_step=3,
    spread_models=10,
    resident_models=1000,
    idle_s=5,
    zipf_models=2000,
    zipf_s=3,
    fleet_copies=5,
    shared_onnx_step=200,
    shared_savedmodel_step=40,
    shared_resident_models=10_000,
)
QUICK = Effort(
    rounds=1,
    close_rounds=1,
    jvm_warm_up_s=1,
    warm_up_s=0.1,
    mlp_s=1,
    large_model_s=0.2,
    onnx_loads=1,
    loads_of_a_kind=1,
    turns_with_onnx=1,
    models_per_memory_step=1,
    spread_models=2,
    resident_models=50,
    idle_s=1,
    zipf_models=200,
    zipf_s=1,
    fleet_copies=1,
    shared_onnx_step=20,
    shared_savedmodel_step=3,
    shared_resident_models=150,
)
