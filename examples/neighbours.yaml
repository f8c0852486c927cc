# The noise for every experiment. They are Burstable, because the default kernel already gives
# BestEffort pods next to nothing.
apiVersion: apps/v1
kind: Deployment
metadata: {name: neighbour, namespace: ml}
spec:
  replicas: 8
  selector:
    matchLabels: {app: neighbour}
  template:
    metadata:
      labels: {app: neighbour}
      annotations:
        tier.temper.nri.io: background
    spec:
      containers:
        - name: spinner
          image: busybox
          args: [sh, -c, "while :; do :; done"]
          resources:
            requests: {cpu: "75m", memory: 32Mi}
            limits: {memory: 32Mi}
