version: 1
name: llama-cpp
description: llama.cpp on CPUs, with a core for each compute thread
images: ["*llama*"]
groups:
  # They have no names of their own, and spin at barriers, so one that is slowed slows them all.
  - name: compute
    hottest: auto
    class: exclusive
# --threads on the command line wins over this.
threadVariables: [LLAMA_ARG_THREADS]
