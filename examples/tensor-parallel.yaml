# vLLM on four GPUs. The engine loop and each worker poll for one another, and each gets a core.
# On cores of two threads, a request of 10 makes all five firm.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm-large, namespace: ml}
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm-large}
  template:
    metadata:
      labels: {app: vllm-large}
      annotations:
        tier.temper.nri.io: critical
        profile.temper.nri.io: vllm
    spec:
      containers:
        - name: server
          image: example.com/vllm-openai
          args: [/models/large, --tensor-parallel-size, "4"]
          env:
            - {name: NCCL_SET_THREAD_NAME, value: "1"}
          resources:
            requests: {cpu: "10", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
