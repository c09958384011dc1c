"""Changes to a traced graph."""

import logging

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lightning_ood.export.onnx_guard import NGRAMS


def in_int8(model: ir.Model) -> ir.Model:
    """The encoders' matrix products in 8 bits. Detectors stay as they are.

    Each token's activations get scales of their own. With one scale for a whole batch, as in ordinary dynamic
    quantisation, a text's neighbours would set how coarsely it is rounded, and calibration would not hold.
    """
    logging.root.addHandler(placeholder := logging.NullHandler())  # Or the import would set up logging for everyone.
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.root.removeHandler(placeholder)
    exact: set[ir.Node | None] = set()
    # A detector starts by making its features float64, and a kernel head by joining the n-grams to them.
    for node in model.graph.all_nodes():
        inputs = [value for value in node.inputs if value]
        if any(each.dtype == ir.DataType.DOUBLE or each.name == NGRAMS or each.producer() in exact for each in inputs):
            exact.add(node)
    names = [node.name for node in exact if node]
    quantizer = MatMulNBitsQuantizer(
        ir.to_proto(model), bits=8, block_size=128, is_symmetric=True, accuracy_level=4, nodes_to_exclude=names
    )
    quantizer.process()
    return ir.from_proto(quantizer.model.model)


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
