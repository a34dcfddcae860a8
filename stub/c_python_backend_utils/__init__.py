"""The name of Triton's compiled module, which some models import directly."""

from triton_python_backend_utils import *  # noqa: F403
from triton_python_backend_utils._metrics import MetricKind
from triton_python_backend_utils._request import MemoryType as MemoryType

COUNTER, GAUGE, HISTOGRAM = MetricKind.COUNTER, MetricKind.GAUGE, MetricKind.HISTOGRAM
