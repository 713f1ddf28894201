"""Build an ONNX graph operation by operation, with no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

OPSETS = {"": 17, "ai.onnx.ml": 3}
IR_VERSION = 8


@dataclass
class Graph:
    """A graph under construction. Each of its values is known by a name."""

    nodes: list[Any] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operation, and return its result. An input that is not a name is a constant."""
        names = [own if isinstance(own, str) else self._constant(own) for own in inputs]
        result = f"{operation}_{len(self.nodes)}"
        outputs = [result, f"{result}_indices"] if operation == "TopK" else [result]
        self.nodes.append(helper.make_node(operation, names, outputs, **attributes))
        return result

    def cast(self, value: str, kind: type) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def to_bytes(
        self, inputs: Mapping[str, int], outputs: Mapping[str, str], metadata: Mapping[str, str]
    ) -> bytes:
        """Return the file. `inputs` has each one's width, and `outputs` each one's (N, 1) value."""
        ends = [helper.make_node("Identity", [own], [name]) for name, own in outputs.items()]
        given, made = (
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", n])
                for name, n in own.items()
            ]
            for own in (inputs, dict.fromkeys(outputs, 1))
        )
        model = helper.make_model(
            helper.make_graph([*self.nodes, *ends], "secondsite", given, made, self.constants),
            opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
            ir_version=IR_VERSION,
        )
        helper.set_model_props(model, dict(metadata))
        return model.SerializeToString()
