"""ONNX Runtime on a small random model, for ever.

Usage: onnx_server.py THREADS, where 0 leaves the choice to the runtime.
The number of inferences so far is the size of /run/load/progress.
"""

import sys

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

WIDTH = 192
LAYERS = 6


def model() -> bytes:
    weights = numpy_helper.from_array(np.eye(WIDTH, dtype=np.float32), "w")
    nodes = [helper.make_node("MatMul", [f"x{n}", "w"], [f"x{n + 1}"]) for n in range(LAYERS)]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [WIDTH, WIDTH])
        for n in (0, LAYERS)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], [weights])
    opsets = [helper.make_opsetid("", 17)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(sys.argv[1])
    session = onnxruntime.InferenceSession(model(), options, ["CPUExecutionProvider"])
    batch = {"x0": np.ones((WIDTH, WIDTH), dtype=np.float32)}
    with open("/run/load/progress", "wb", buffering=0) as progress:
        while True:
            session.run(None, batch)
            progress.write(b".")


if __name__ == "__main__":
    main()
