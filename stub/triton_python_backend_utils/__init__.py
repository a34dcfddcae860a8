"""What a model.py imports: the API of Triton's Python backend, on pb-runtime.

import triton_python_backend_utils as pb_utils
"""

import sys as _sys

# Triton's stub has this module compiled in, and no other process does.
if "c_python_backend_utils" in _sys.builtin_module_names:
    from triton_python_backend_utils._triton import step_aside as _step_aside

    _step_aside()
else:
    from pb_runtime.wire import structs as _structs
    from triton_python_backend_utils._batched import batched
    from triton_python_backend_utils._config import (
        ModelConfig,
        get_input_config_by_name,
        get_output_config_by_name,
        using_decoupled_model_transaction_policy,
    )
    from triton_python_backend_utils._errors import TritonError, TritonModelException
    from triton_python_backend_utils._functions import (
        TRITON_STRING_TO_NUMPY,
        deserialize_bytes_tensor,
        get_model_dir,
        is_model_ready,
        load_model,
        numpy_to_triton_type,
        serialize_byte_tensor,
        triton_string_to_numpy,
        triton_to_numpy_type,
        unload_model,
    )
    from triton_python_backend_utils._logger import Logger
    from triton_python_backend_utils._metrics import Metric, MetricFamily
    from triton_python_backend_utils._request import (
        InferenceRequest,
        InferenceTrace,
        PreferredMemory,
        get_input_tensor_by_name,
    )
    from triton_python_backend_utils._request import MemoryType as _MemoryType
    from triton_python_backend_utils._response import (
        TRITONSERVER_RESPONSE_COMPLETE_FINAL,
        InferenceResponse,
        InferenceResponseSender,
        ResponseIterator,
        get_output_tensor_by_name,
    )
    from triton_python_backend_utils._tensor import Tensor, empty, to_numpy

    TRITONSERVER_MEMORY_CPU = _MemoryType.TRITONSERVER_MEMORY_CPU
    TRITONSERVER_MEMORY_GPU = _MemoryType.TRITONSERVER_MEMORY_GPU
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = _structs.SEQUENCE_START
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = _structs.SEQUENCE_END
    TRITONSERVER_REQUEST_RELEASE_ALL = _structs.RELEASE_ALL
    TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = _structs.RELEASE_RESCHEDULE

__all__ = [
    "TRITONSERVER_MEMORY_CPU",
    "TRITONSERVER_MEMORY_GPU",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_END",
    "TRITONSERVER_REQUEST_FLAG_SEQUENCE_START",
    "TRITONSERVER_REQUEST_RELEASE_ALL",
    "TRITONSERVER_REQUEST_RELEASE_RESCHEDULE",
    "TRITONSERVER_RESPONSE_COMPLETE_FINAL",
    "TRITON_STRING_TO_NUMPY",
    "InferenceRequest",
    "InferenceResponse",
    "InferenceResponseSender",
    "InferenceTrace",
    "Logger",
    "Metric",
    "MetricFamily",
    "ModelConfig",
    "PreferredMemory",
    "ResponseIterator",
    "Tensor",
    "TritonError",
    "TritonModelException",
    "batched",
    "deserialize_bytes_tensor",
    "empty",
    "get_input_config_by_name",
    "get_input_tensor_by_name",
    "get_model_dir",
    "get_output_config_by_name",
    "get_output_tensor_by_name",
    "is_model_ready",
    "load_model",
    "numpy_to_triton_type",
    "serialize_byte_tensor",
    "to_numpy",
    "triton_string_to_numpy",
    "triton_to_numpy_type",
    "unload_model",
    "using_decoupled_model_transaction_policy",
]
