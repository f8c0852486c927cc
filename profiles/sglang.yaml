version: 1
name: sglang
description: SGLang, with a core for each GPU's scheduler
images: ["*sglang*"]
# The HTTP server, the tokenizers and the detokenizer need CPUs besides those cores.
placement: grouped
# With SGLANG_SET_CPU_AFFINITY=1 it pins itself by the host's CPU numbers, and fails outside its cpuset.
cpuset: all
groups:
  # Each is both the engine loop and the worker of one GPU.
  - name: schedulers
    names: ["sglang::schedul"]
    mainThreads: true
    hottest: gpus
    class: exclusive
  # The HTTP server's event loop, the detokenizer and the router between replicas.
  - name: server-and-detokenizer
    mainThreads: true
    class: latency
  # These carry requests and tokens between the processes.
  - name: messages
    names: ["sglang::schedul", "ZMQbg/*", "NCCL Progress*"]
    class: latency
  # The HTTP server's other threads, which inherit its name.
  - name: tokenizers
    names: [sglang, "python*", "sglang::tokeniz", "ThreadPoolExec*"]
    class: yield
