# llama.cpp's threads spin at barriers, so it must not start more than it has cores.
# Four CPUs are two cores of two; the profile runs one thread on each, and sets LLAMA_ARG_THREADS.
apiVersion: apps/v1
kind: Deployment
metadata: {name: llama, namespace: ml}
spec:
  replicas: 1
  selector:
    matchLabels: {app: llama}
  template:
    metadata:
      labels: {app: llama}
      annotations:
        tier.temper.nri.io: critical
        profile.temper.nri.io: llama-cpp
        threads.temper.nri.io: "2"
    spec:
      containers:
        - name: server
          image: example.com/llama-server
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {cpu: "4", memory: 6Gi}
