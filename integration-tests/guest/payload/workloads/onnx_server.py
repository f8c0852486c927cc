"""ONNX Runtime on a small ResNet with random weights, for ever.

Usage: onnx_server.py THREADS, where 0 leaves the choice to the runtime.
"""

import sys

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import progress

CHANNELS = 16
SHAPE = [1, CHANNELS, 16, 16]
BLOCKS = 3


def model() -> bytes:
    kernel = np.random.default_rng(0).normal(0, 0.05, (CHANNELS, CHANNELS, 3, 3))
    nodes = []
    for n in range(BLOCKS):
        nodes += [
            helper.make_node("Conv", [f"x{n}", "w"], [f"a{n}"], pads=[1] * 4),
            helper.make_node("Relu", [f"a{n}"], [f"b{n}"]),
            helper.make_node("Conv", [f"b{n}", "w"], [f"c{n}"], pads=[1] * 4),
            helper.make_node("Add", [f"c{n}", f"x{n}"], [f"d{n}"]),
            helper.make_node("Relu", [f"d{n}"], [f"x{n + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, SHAPE) for n in (0, BLOCKS)
    )
    weights = numpy_helper.from_array(kernel.astype(np.float32), "w")
    graph = helper.make_graph(nodes, "resnet", [first], [last], [weights])
    opsets = [helper.make_opsetid("", 17)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(sys.argv[1])
    session = onnxruntime.InferenceSession(model(), options, ["CPUExecutionProvider"])
    batch = {"x0": np.ones(SHAPE, dtype=np.float32)}

    def infer() -> float:
        session.run(None, batch)
        return 0

    progress.repeat(infer)


if __name__ == "__main__":
    main()
