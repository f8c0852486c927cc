# Training on two nodes with four GPUs each. Every step waits for the slowest rank, so neighbours on
# one node hold up both. Each rank and its DataLoader workers run next to that rank's GPU.
apiVersion: v1
kind: Service
metadata: {name: ddp, namespace: ml}
spec:
  clusterIP: None
  selector: {app: ddp}
---
apiVersion: batch/v1
kind: Job
metadata: {name: ddp, namespace: ml}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels: {app: ddp}
      annotations:
        tier.temper.nri.io: critical
        profile.temper.nri.io: pytorch
    spec:
      subdomain: ddp
      restartPolicy: Never
      containers:
        - name: trainer
          image: example.com/pytorch-trainer
          command: [torchrun, --nnodes=2, --nproc-per-node=4, --rdzv-backend=c10d, --rdzv-endpoint=ddp-0.ddp, train.py]
          env:
            # Without this, NCCL's proxy threads have no name for the profile to find.
            - {name: NCCL_SET_THREAD_NAME, value: "1"}
          resources:
            requests: {cpu: "16", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 4}
