version: 1
name: pytorch-cpu
description: PyTorch training on CPUs, with a core for each compute thread or rank
images: ["*torch*cpu*"]
groups:
  # Every rank waits for these.
  - name: collectives
    names: [pt_gloo_runloop, gloo_tcp_loop]
    class: latency
  - name: data-loaders
    names: [pt_data_worker]
    class: yield
  # Each rank's main thread and its OpenMP pool, which have no names of their own.
  - name: compute
    hottest: auto
    class: exclusive
# No threadVariables: torchrun and Ray choose a value for each rank only where they find none.
