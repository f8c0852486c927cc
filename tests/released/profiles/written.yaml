# Every key of a profile, and two profiles in one file.
version: 1
name: server
description: A pool of workers behind gRPC
images: ["*/server:*"]
placement: confined
groups:
  - {name: io, names: ["grpc*", event_loop], class: latency}
  - {name: compute, hottest: auto, class: exclusive}
  - {name: logs, names: flusher, class: yield}
threadVariables: [OMP_NUM_THREADS, GOMAXPROCS]
variants:
  - when: {cores: {min: 1, max: 2}, threadsPerCore: 2}
    placement: grouped
    groups:
      - {name: compute, hottest: 1, class: exclusive}
    threadVariables: MKL_NUM_THREADS
---
version: 1
name: pair
groups:
  - {name: hot, hottest: 2, class: exclusive}
