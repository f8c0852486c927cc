# A trainer whose input pipeline wants about 7 CPUs and requests 2.
# As `high`, with no CPU limit, it gets the surplus ahead of its neighbours.
apiVersion: batch/v1
kind: Job
metadata: {name: resnet18, namespace: ml}
spec:
  template:
    metadata:
      labels: {app: resnet18}
      annotations:
        tier.temper.nri.io: high
        profile.temper.nri.io: pytorch
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: example.com/resnet18-trainer
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
