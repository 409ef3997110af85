"""The one way that a session's graph is run."""

from typing import Any

from sagemaker_mm.tfs_api.tensorflow_import import config_pb2


def callable_of(session: Any, **options: list[str]) -> Any:
    """Its plan goes when it does. `session.run` would keep one, with a copy of the graph's functions, for good."""
    return session._make_callable_from_options(config_pb2.CallableOptions(**options))
