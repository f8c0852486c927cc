version: 1
name: onnx
description: ONNX Runtime on CPUs, with a core for each intra-op thread
images: ["*onnx*"]
groups:
  # The pool's threads have no names of their own, and the caller's thread works beside them.
  - name: intra-op
    hottest: auto
    class: exclusive
# Only recent releases read the first. Otherwise set intra_op_num_threads in the session's options.
threadVariables: [ORT_INTRA_OP_NUM_THREADS, OMP_NUM_THREADS]
