# Three hot inference threads. The profile gives each a core. With the tier alone it owns two, and
# the third thread takes a shared one. Set intra_op_num_threads to 3 in the server.
apiVersion: apps/v1
kind: Deployment
metadata: {name: onnx, namespace: ml}
spec:
  replicas: 1
  selector:
    matchLabels: {app: onnx}
  template:
    metadata:
      labels: {app: onnx}
      annotations:
        tier.temper.nri.io: critical
        profile.temper.nri.io: onnx
    spec:
      containers:
        - name: server
          image: example.com/onnx-resnet50
          resources:
            requests: {cpu: "3", memory: 2Gi}
            limits: {cpu: "3", memory: 2Gi}
