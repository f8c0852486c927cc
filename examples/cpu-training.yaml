# A Guaranteed trainer with a core for each of its three threads, lent to background work while it waits.
apiVersion: batch/v1
kind: Job
metadata: {name: trainer, namespace: ml}
spec:
  template:
    metadata:
      labels: {app: trainer}
      annotations:
        tier.temper.nri.io: critical
        profile.temper.nri.io: pytorch-cpu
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
