# llama.cpp's threads spin at barriers, so it must not start more than it has cores.
# Four CPUs are two cores of two; confined, it runs one thread on each and nowhere else.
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
        placement.temper.nri.io: confined
    spec:
      containers:
        - name: server
          image: example.com/llama-server
          env:
            - {name: LLAMA_ARG_THREADS, value: "2"}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {cpu: "4", memory: 6Gi}
