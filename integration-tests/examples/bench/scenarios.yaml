# The scenarios of `make bench`. docs/benchmarks.md has the method.
#
# shape     the guest: `plain` is 2 CPUs, `smt` is 3 cores of 2 threads, modelled
# command   {cpus} and {cores} are the node's, and {hot} is one less than {cores}
# request   `hot` for that many CPUs, or `quarter` of the node
# figures   the first is the one that arms are compared by
# best      our arm that the targets hold to, chosen before the run

- &accelerator
  name: a-training
  about: PyTorch training whose DataLoader wants every CPU and requests a quarter
  shape: plain
  command: trainer.py --workers {cpus} --accelerator-ms 20
  request: quarter
  tier: high
  profile: pytorch
  figures: [rate, accelerator]
  arms: [default, quotas, cpu-idle, layered, fallback, tier, profile]
  best: profile
  targets: [idle, loaded, rivals]
  quick: true

- <<: *accelerator
  name: a-training-unlabelled
  about: The same, beside neighbours with no tier, whose requests are honoured
  neighbours: normal
  # cpu.idle and our layers for scx_layered would ignore those requests.
  arms: [default, quotas, fallback, tier, profile]
  targets: [rivals]
  quick: false

- name: e-server
  about: A server with heavy preprocessing, at a fixed rate of requests
  shape: plain
  command: respond {hot} --period-us 10000 --compute-us 4000 --accelerator-us 1000
  request: hot
  tier: critical
  figures: [p99, p50]
  arms: [default, quotas, static-cores, cpu-idle, layered, fallback, tier, lend-idle]
  best: lend-idle
  targets: [rivals, tail, lending]
  quick: true

- name: f-right-sized
  about: A Guaranteed trainer that uses no more than it requests
  shape: plain
  command: cpu_trainer.py {hot}
  request: hot
  guaranteed: true
  tier: critical
  figures: [rate]
  arms: [default, tier]
  best: tier
  targets: [boundary]

- name: f-accelerator-bound
  about: Serving that waits for its accelerator, which is always modelled
  shape: plain
  command: respond 1 --compute-us 300 --accelerator-us 30000
  request: quarter
  tier: high
  figures: [rate, accelerator]
  arms: [default, tier]
  best: tier
  targets: [boundary]

- name: f-small-node
  about: ONNX Runtime with more threads than there are cores to own
  shape: plain
  command: onnx_server.py {cores}
  request: hot
  tier: critical
  profile: onnx
  threads: "{cores}"
  figures: [rate]
  arms: [default, tier, profile]
  best: profile
  targets: [boundary]

- &hot-threads
  name: c-onnx
  about: ONNX Runtime on a small ResNet
  shape: smt
  command: onnx_server.py {hot}
  request: hot
  guaranteed: true
  tier: critical
  profile: onnx
  figures: [rate]
  arms: [default, quotas, static-blind, static-cores, cpu-idle, layered, fallback, tier, profile, lend-idle]
  best: profile
  targets: [idle, loaded, rivals]
  quick: true

- <<: *hot-threads
  name: c-onnx-unlabelled
  about: The same, beside neighbours with no tier, whose requests are honoured
  neighbours: normal
  arms: [default, quotas, static-blind, static-cores, fallback, tier, profile]
  targets: [rivals]
  quick: false

- <<: *hot-threads
  name: d-llama
  about: llama.cpp on a small model; a unit is eight tokens
  command: >-
    relay 8 -- /usr/bin/llama-completion -m /usr/local/share/workloads/tiny.gguf -t {hot}
    -p a -n -1 -c 256 --ignore-eos --context-shift -no-cnv --no-warmup
  profile: llama-cpp
  figures: [p50, p90]
  # It leaves no idle time to lend.
  arms: &always-busy [default, quotas, static-blind, static-cores, cpu-idle, layered, fallback, tier, profile]
  quick: false

- <<: *hot-threads
  name: b-cpu-training
  about: PyTorch training on CPUs, Guaranteed
  command: cpu_trainer.py {hot}
  profile: pytorch-cpu
  arms: *always-busy
  quick: false

- <<: *hot-threads
  name: b-ranks
  about: The same as one rank for each hot thread, under torchrun with gloo
  # Debian builds PyTorch without libuv, and torchrun's own TCP store cannot do without it.
  command: >-
    /usr/bin/env GLOO_SOCKET_IFNAME=lo USE_LIBUV=0 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    /usr/bin/torchrun --rdzv-backend c10d --rdzv-conf store_type=file --local-addr 127.0.0.1 --nproc-per-node {hot}
    /usr/local/share/workloads/cpu_trainer.py 1
  profile: pytorch-cpu
  figures: [p99, rate]
  quick: false
