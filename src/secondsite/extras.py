from secondsite.errors import ONNX_MODULES as ONNX_MODULES  # MOVED
from secondsite.errors import require_extra as require_extra  # MOVED
