# A Guaranteed trainer that owns two cores, and lends them to background work while it waits.
apiVersion: batch/v1
kind: Job
metadata: {name: trainer, namespace: ml}
spec:
  template:
    metadata:
      labels: {app: trainer}
      annotations:
        tier.temper.nri.io: critical
        lend-idle.temper.nri.io: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: example.com/cpu-trainer
          env:
            - {name: OMP_NUM_THREADS, value: "3"}
          resources:
            requests: {cpu: "3", memory: 4Gi}
            limits: {cpu: "3", memory: 4Gi}
