# vLLM on one GPU. The profile gives the engine loop a core, and leaves a second for the API server.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm, namespace: ml}
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        tier.temper.nri.io: critical
        profile.temper.nri.io: vllm
    spec:
      containers:
        - name: server
          image: example.com/vllm-openai
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
