"""Rewriting a traced graph's matrix products in 8 bits."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, TopologicalSortPass

from lightning_ood.export.onnx_guard import NGRAMS

SIMILARITIES = "similarities"  # An output of a kernel head in int8: of the text to each landmark.
# With 7-bit weights no sum of two products overflows 16 bits, so every processor computes the same integers.
_LARGEST_WEIGHT = 63
_GELU_ZERO = 32  # GELU is never below -0.17, so its values need few levels below zero.


def in_int8(model: ir.Model, sample: Mapping[str, np.ndarray], landmarks: NDArray[np.float32] | None) -> None:
    """Compute the encoders' matrix products in 8 bits, and a kernel head's with its `landmarks`. Detectors stay.

    Each token's activations get a scale of their own. With one scale for a whole batch, as in ordinary dynamic
    quantisation, a text's neighbours would set how coarsely it is rounded, and calibration would not hold.

    Args:
        sample: Inputs of the graph, which show how large each of an encoder's features usually is.
    """
    graph, exact, of_encoders, of_head = model.graph, set[ir.Node | None](), {}, {}
    for node in graph:
        # A detector starts by making its features float64, and a kernel head by joining the n-grams to them.
        inputs = [value for value in node.inputs if value]
        if any(each.dtype == ir.DataType.DOUBLE or each.name == NGRAMS or each.producer() in exact for each in inputs):
            exact.add(node)
        if (weights := _weights_of(node)) is not None:
            if node not in exact:
                of_encoders[node] = weights
            elif landmarks is not None and np.array_equal(weights.T, landmarks):
                of_head[node] = weights
    usual = _usual_inputs(model, list(of_encoders), sample)
    graph.opset_imports["com.microsoft"] = 1
    for node, weights in (of_encoders | of_head).items():
        tape = _Tape(graph, node)
        product = _similarities(tape, weights) if node in of_head else _encoder_product(tape, weights, usual[node])
        product.type, product.shape = node.outputs[0].type, node.outputs[0].shape
        ir.convenience.replace_all_uses_with(node.outputs[0], product)
        if node in of_head:
            product.name = SIMILARITIES
            graph.outputs.append(product)
    for clean in (TopologicalSortPass(), RemoveUnusedNodesPass(), NameFixPass()):
        clean(model)


def _usual_inputs(model: ir.Model, nodes: list[ir.Node], sample: Mapping[str, np.ndarray]) -> dict[ir.Node, np.ndarray]:
    """Run the sample, and return the rows that each of `nodes` multiplies."""
    outputs, count = model.graph.outputs, len(model.graph.outputs)
    read = {node: value for node in nodes if (value := node.inputs[0])}
    outputs.extend([value for value in dict.fromkeys(read.values()) if not value.is_graph_output()])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ir.save(model, path := Path(folder, "graph.onnx"), external_data="weights")
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        found = dict(zip(outputs, session.run(None, dict(sample)), strict=True))
    while len(outputs) > count:
        outputs.pop()
    return {node: found[value].reshape(-1, found[value].shape[-1]) for node, value in read.items()}


def _weights_of(node: ir.Node) -> NDArray[np.float32] | None:
    """Return the constant (inputs, outputs) matrix that the node multiplies by, if it does."""
    if node.op_type not in ("MatMul", "Gemm") or node.outputs[0].is_graph_output():
        return None
    settings, factor = {name: each.value for name, each in node.attributes.items()}, node.inputs[1]
    transposed = bool(settings.get("transB"))
    if factor and (source := factor.producer()) and source.op_type == "Transpose":
        factor, transposed = source.inputs[0], not transposed
    plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
    if not plain or not factor or factor.const_value is None or factor.dtype != ir.DataType.FLOAT:
        return None
    weights = factor.const_value.numpy()
    return None if weights.ndim != 2 else weights.T if transposed else weights


class _Tape(ir.tape.Tape):
    """Adds the operations that replace `node`."""

    def __init__(self, graph: ir.Graph, node: ir.Node) -> None:
        super().__init__(graph)
        self.node = node

    def constant(self, name: str, value: np.ndarray | np.generic) -> ir.Value:
        return self.initializer(ir.tensor(np.asarray(value, order="C")), f"{self.node.name}.{name}")


def _encoder_product(tape: _Tape, weights: np.ndarray, usual: np.ndarray) -> ir.Value:
    """A few features are far larger than the rest, and would make the rounding coarse.

    So each is first scaled down, and its weights up (SmoothQuant; Xiao et al., 2023). The bias then makes up for the
    mean error of the rounded weights.
    """
    rows, _, *given_bias = tape.node.inputs
    if not _follows_gelu(rows):
        sizes = np.sqrt(np.abs(usual).max(0).clip(0.05) / np.abs(weights).max(1).clip(1e-4))
        rows = tape.op("Mul", [rows, tape.constant("smoothing", 1 / sizes)])
        weights, usual = weights * sizes[:, None], usual / sizes
    product, rounded_weights = _int8_product(tape, rows, weights, float(usual.min()) if _follows_gelu(rows) else None)
    bias = tape.constant("mean_error", usual.mean(0) @ (weights - rounded_weights))
    return tape.op("Add", [product, tape.op("Add", [bias, *given_bias]) if any(given_bias) else bias])


def _similarities(tape: _Tape, landmarks: np.ndarray) -> ir.Value:
    """All rows share a large mean m, which is kept out of the rounding: x·l = (x − m)·(l − m) + m·(l − m) + x·m."""
    rows, mean = tape.node.inputs[0], landmarks.mean(1)
    centred = landmarks - mean[:, None]
    product, _ = _int8_product(tape, tape.op("Sub", [rows, tape.constant("mean", mean)]), centred)
    product = tape.op("Add", [product, tape.constant("mean_to_landmarks", mean @ centred)])
    return tape.op("Add", [product, tape.op("MatMul", [rows, tape.constant("mean_column", mean[:, None])])])


def _follows_gelu(rows: ir.Value | None) -> bool:
    return bool(rows and (source := rows.producer()) and source.op_type == "Gelu")


def _int8_product(
    tape: _Tape, rows: ir.Value | None, weights: np.ndarray, lowest: float | None = None
) -> tuple[ir.Value, np.ndarray]:
    """Divide each row by its largest value, round, multiply in integers and scale back. Return the weights too.

    Args:
        lowest: The lowest value that the rows have, if that is near zero.
    """
    axis, zero = tape.constant("axis", np.array([-1], np.int64)), 128
    if lowest is not None:
        zero = _GELU_ZERO
        least = tape.constant("least", np.float32(max(1e-12, -lowest * (255 - zero) / zero)))
        top = tape.op("Max", [tape.op("ReduceMax", [rows, axis]), least])
    else:
        top = tape.op("ReduceMax", [tape.op("Abs", [rows]), axis])
    step, zero_point = tape.constant("step", np.float32(1 / (255 - zero))), tape.constant("zero", np.uint8(zero))
    rounded = tape.op("QuantizeLinear", [tape.op("Div", [rows, top]), step, zero_point])
    steps = np.abs(weights).max(0).clip(1e-12) / np.float32(_LARGEST_WEIGHT)
    integers = np.rint(weights / steps)
    factors = [rounded, tape.constant("weights", integers.astype(np.int8)), step, tape.constant("steps", steps)]
    product = tape.op("MatMulIntegerToFloat", [*factors, zero_point], domain="com.microsoft")
    return tape.op("Mul", [product, top]), integers * steps
