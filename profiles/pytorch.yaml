version: 1
name: pytorch
description: PyTorch training, with the threads that feed the accelerator ahead of the data loaders
images: ["*torch*"]
# Groups go by name, so they hold for any number of ranks. Releases before 2.4 do not name their threads.
groups:
  - name: feeders
    names: [pt_data_pin, "pt_autograd_*", pt_gloo_runloop, gloo_tcp_loop]
    class: latency
  # NCCL's proxy threads move data between nodes. They have names only with NCCL_SET_THREAD_NAME=1.
  - name: nccl-proxies
    names: ["NCCL Progress*"]
    class: latency
  # They work ahead of the step, so each rank's main thread and compute pool go first.
  - name: data-loaders
    names: [pt_data_worker]
    class: yield
# No threadVariables: torchrun and Ray choose a value for each rank only where they find none.
