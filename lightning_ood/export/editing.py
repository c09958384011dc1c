"""Adding the calibration to a traced graph."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray


def add_p_values(model: ir.Model) -> None:
    """Put the output `p_value` first. It reads a constant that `calibrate` fills."""
    graph, tape = model.graph, ir.tape.Tape(model.graph)
    score = graph.outputs[0]
    calibration = tape.initializer(ir.tensor(np.zeros(1)), "calibration")
    columns = tape.initializer(ir.tensor(np.array([1], dtype=np.int64)), "calibration_axis")
    as_high = tape.op("GreaterOrEqual", [calibration, tape.op("Unsqueeze", [score, columns])])
    flags = tape.op("Cast", [as_high], {"to": ir.DataType.DOUBLE})
    count = tape.op("ReduceSum", [flags, columns], {"keepdims": 0})
    size = tape.op("Cast", [tape.op("Size", [calibration])], {"to": ir.DataType.DOUBLE})
    p_value = tape.op("Div", [count, size])
    p_value.name, p_value.type, p_value.shape = "p_value", score.type, score.shape
    graph.outputs.insert(0, p_value)


def calibrate(model: ir.Model, scores: NDArray[np.float64]) -> None:
    """An infinite score joins them for the text itself: p = (1 + those at least as high) / (n + 1)."""
    constant = model.graph.initializers["calibration"]
    constant.const_value = ir.tensor(np.append(scores, np.inf), name=constant.name)
    constant.shape = ir.Shape([len(scores) + 1])
