"""Cutting an exported VITS graph into parts, and rewriting its decoder for ONNX Runtime's fastest kernels."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper


class Graph:
    """Finds nodes by their operators, since their names differ between versions of the exporter."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._nodes = model, list(model.graph.node)  # in topological order

    def find(self, operator: str) -> list[NodeProto]:
        if not (nodes := [node for node in self._nodes if node.op_type == operator]):
            raise ValueError(f"its graph has no {operator}")
        return nodes

    def consumer(self, tensor: str, operator: str) -> NodeProto:
        (node,) = (node for node in self.find(operator) if tensor in node.input)
        return node

    def last_before(self, tensor: str, operator: str) -> NodeProto:
        return [node for node in self._ancestors([tensor], {}) if node.op_type == operator][-1]

    def cut(self, inputs: dict[str, str], outputs: list[str]) -> onnx.ModelProto:
        """The part that computes `outputs` from `inputs`, which maps tensors to their new names."""
        nodes = self._ancestors(outputs, inputs)
        used = {name for node in nodes for name in node.input}
        types = {each.name: each.type.tensor_type.elem_type for each in self._model.graph.input}
        if "sid" in used and "sid" in types:  # In a model with one speaker, a weight has this name.
            inputs = inputs | {"sid": "speaker"}
        graph = helper.make_graph(
            nodes,
            "part",
            [_tensor(new, types.get(old, TensorProto.FLOAT)) for old, new in inputs.items()],
            [_tensor(name, TensorProto.FLOAT) for name in outputs],
            [weight for weight in self._model.graph.initializer if weight.name in used],
        )
        for node in graph.node:
            node.input[:] = [inputs.get(name, name) for name in node.input]
        return helper.make_model(
            graph, ir_version=self._model.ir_version, opset_imports=self._model.opset_import
        )

    def _ancestors(self, outputs: list[str], inputs: dict[str, str]) -> list[NodeProto]:
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(name for name in node.input if name not in inputs)
        return nodes[::-1]


def _tensor(name: str, element_type: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, None)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def receptive_field(graph: onnx.GraphProto) -> tuple[int, int]:
    """The input frames on either side that affect an output, and the outputs for each frame."""
    reaches: dict[str, float] = {}
    rate = 1
    for node in graph.node:
        reach = max((reaches.get(name, 0) for name in node.input), default=0)
        if node.op_type in ("Conv", "ConvTranspose"):
            attributes = _attributes(node)
            rate *= attributes["strides"][0]
            reach += max(attributes["pads"]) / rate  # Every convolution is padded to keep its length.
        reaches |= dict.fromkeys(node.output, reach)
    return math.ceil(reaches[graph.output[0].name]) + (rate > 1), rate


def blocked_decoder(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same HiFi-GAN on [1, channels, 1, time], which starts with a transposed convolution.

    ONNX Runtime's fastest kernels keep channels in blocks. It has them only for plain convolutions in 2D, and
    converts the layout before and after any other operator, so this uses as few others as it can.
    """
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    nodes: list[NodeProto] = []
    first = next(node for node in model.graph.node if node.op_type == "ConvTranspose")
    channels = input_channels = len(weights[first.input[1]])

    def constant(name: str, value: np.ndarray) -> str:
        weights[name] = value
        return name

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"blocked/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for node in model.graph.node:
        attributes = _attributes(node)
        if node.op_type == "Conv":
            x, weight, *biases = node.input
            (left, right), (dilation,) = attributes["pads"], attributes["dilations"]
            weight = constant(f"{weight}/2d", weights[weight][:, :, None])
            add("Conv", x, weight, *biases, pads=[0, left, 0, right], dilations=[1, dilation])
        elif node.op_type == "ConvTranspose":
            # A convolution over three frames gives each of the `stride` phases. They are then interleaved.
            (x, weight, bias), (stride,) = node.input, attributes["strides"]
            before, (width, channels, size) = stride - attributes["pads"][0], weights[weight].shape
            taps = np.pad(weights[weight], ((0, 0), (0, 0), (before, 3 * stride - size - before)))
            taps = taps.reshape(width, channels, 3, stride)[:, :, ::-1].transpose(1, 3, 0, 2)
            weight = constant(f"{weight}/2d", taps.reshape(channels * stride, width, 1, 3))
            x = add(
                "Conv", x, weight, constant(f"{bias}/2d", weights[bias].repeat(stride)), pads=[0, 1, 0, 1]
            )
            x = add("Reshape", x, constant(f"{weight}/phases", np.array([1, channels, stride, -1])))
            x = add("Transpose", x, perm=[0, 1, 3, 2])
            x = add("Reshape", x, constant(f"{weight}/time", np.array([1, channels, 1, -1])))
            add("MaxPool", x, kernel_shape=[1, 1])  # It changes nothing but the layout, once for all readers.
        elif node.op_type == "LeakyRelu" and nodes[-1].op_type != "Conv":
            # An activation stays in blocks only if it is fused into a convolution, here one by 1.
            ones = constant(f"ones/{channels}", np.ones((channels, 1, 1, 1), np.float32))
            add("LeakyRelu", add("Conv", node.input[0], ones, group=channels), **attributes)
        else:
            add(node.op_type, *node.input, **attributes)
        nodes[-1].output[0] = node.output[0]
    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "decoder",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, [1, input_channels, 1, None])],
        model.graph.output,
        [numpy_helper.from_array(value, name) for name, value in weights.items() if name in used],
    )
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
