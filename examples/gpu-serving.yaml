# Serving that is bound by its GPU and stays within its request. Expect no gain from a tier.
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm, namespace: ml}
spec:
  replicas: 1
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
      annotations:
        tier.temper.nri.io: high
    spec:
      containers:
        - name: server
          image: example.com/llm-server
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {cpu: "2", memory: 16Gi, nvidia.com/gpu: 1}
