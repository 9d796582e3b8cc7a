"""PP-OCRv6's two small networks, from rapidocr's wheel, rebuilt for speed and run by OpenVINO."""

import json
import os
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Importing it reports to Google otherwise.

import openvino as ov
import openvino.opset13 as ops
from openvino.passes import ConstantFolding

Floats = NDArray[np.float32]
Grey = NDArray[np.uint8]

RANGES = Path(__file__).with_name("ranges.json")


class Alphabet(NamedTuple):
    """The recogniser's last layer. The first class is CTC's blank."""

    characters: list[str]
    weights_DC: Floats
    biases_C: Floats


class Network:
    """On one thread, from a batch of grey images to a result that the next call overwrites."""

    def __init__(self, graph: ov.Model) -> None:
        _to_int8(graph, json.loads(RANGES.read_text())[graph.friendly_name])
        options = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        self._request = ov.Core().compile_model(graph, "CPU", options).create_infer_request()

    def __call__(self, images_BHW: Grey) -> Floats:
        return self._request.infer([images_BHW[:, None]], share_outputs=True)[0]


def detector() -> ov.Model:
    """Gives each pixel's logit of lying in the core of a line.

    Its two transposed convolutions become 1 x 1 convolutions, which take a tenth of the time.
    """
    graph = _read("det")
    first, second = _nodes(graph, "ConvolutionBackpropData")
    (inner, inner_bias), (outer, outer_bias) = map(_parameters, (first, second))
    widened = _pointwise(
        first.input_value(0),
        inner.transpose(2, 3, 1, 0).reshape(-1, len(inner)),
        np.tile(inner_bias, 4),
    )
    eye = np.eye(2, dtype=np.float32)
    spread = np.einsum("ya,xb,cij->yixjabc", eye, eye, outer[:, 0]).reshape(16, -1)
    logits = _pointwise(ops.relu(widened), spread, np.tile(outer_bias, 16))
    return _on_grey(graph, ops.depth_to_space(logits, "blocks_first", 4), "detector")


def recogniser() -> tuple[ov.Model, Alphabet]:
    """Gives a state for every eight columns of a line, from which the alphabet's layer reads."""
    graph = _read("rec")
    last = _nodes(graph, "MatMul")[-1]
    characters = graph.get_rt_info(["framework", "character"]).astype(str).split("\n")
    alphabet = Alphabet(["", *characters, " "], *_parameters(last))
    return _on_grey(graph, last.input_value(0), "recogniser"), alphabet


def quantisable(graph: ov.Model) -> list[Any]:
    """The convolutions that lose nothing in int8: 1 x 1, over a whole image."""
    return [
        node
        for node in _nodes(graph, "Convolution")
        if node.get_input_shape(1)[2] == 1
        and node.get_input_partial_shape(0)[3].is_dynamic
        and node.friendly_name.startswith("Conv.")
    ]


def _to_int8(graph: ov.Model, ranges: Mapping[str, Sequence[float]]) -> None:
    """`ranges` bounds each convolution's input, as `benchmarks.ocr_ranges` measured it."""
    for node in (node for node in quantisable(graph) if node.friendly_name in ranges):
        low, high = ranges[node.friendly_name]
        step = (high - low) / 255
        low = round(low / step) * step  # Zero stays exact.
        bounds = [np.float32(low), np.float32(low + 255 * step)]
        rounded = ops.fake_quantize(node.input_value(0), *bounds, *bounds, 256)
        weights = _constant(node)
        scales = np.abs(weights).max((1, 2, 3), keepdims=True).clip(1e-8) / 127
        whole = ops.convert(ops.constant((weights / scales).round().astype(np.int8)), "f32")
        node.input(0).replace_source_output(rounded.output(0))
        node.input(1).replace_source_output(ops.multiply(whole, ops.constant(scales)).output(0))


def _read(part: str) -> ov.Model:
    """By path, since importing rapidocr is slow."""
    path = distribution("rapidocr").locate_file(f"rapidocr/models/PP-OCRv6_{part}_small.onnx")
    graph = ov.Core().read_model(str(path))
    for node in _nodes(graph, "Identity"):
        for reader in node.output(0).get_target_inputs():
            reader.replace_source_output(node.input_value(0))
    ConstantFolding().run_on_model(graph)
    return graph


def _on_grey(graph: ov.Model, result: Any, name: str) -> ov.Model:
    pixels = ops.parameter([-1, 1, -1, -1], np.uint8)
    centred = ops.add(ops.multiply(ops.convert(pixels, "f32"), np.float32(2 / 255)), np.float32(-1))
    first = _nodes(graph, "Convolution")[0]
    summed = ops.constant(_constant(first).sum(1, keepdims=True))
    first.input(0).replace_source_output(centred.output(0))
    first.input(1).replace_source_output(summed.output(0))
    return ov.Model([ops.result(result)], [pixels], name)


def _pointwise(source: Any, weights_OI: Floats, biases_O: Floats) -> Any:
    kernel = ops.constant(np.ascontiguousarray(weights_OI[..., None, None]))
    product = ops.convolution(source, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    return ops.add(product, ops.constant(biases_O.reshape(1, -1, 1, 1)))


def _nodes(graph: ov.Model, kind: str) -> list[Any]:
    return [node for node in graph.get_ordered_ops() if node.get_type_name() == kind]


def _constant(node: Any) -> Floats:
    """Its second input."""
    return node.input_value(1).get_node().get_data(copy=True)


def _parameters(node: Any) -> tuple[Floats, Floats]:
    """A layer's weights, and the biases of the addition that follows it."""
    (addition,) = node.output(0).get_target_inputs()
    return _constant(node), _constant(addition.get_node()).ravel()
