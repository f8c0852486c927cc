# Three firm cores, on a node that offers them: see docs/cores.md.
apiVersion: v1
kind: Pod
metadata: {name: whole-cores}
spec:
  containers:
    - name: main
      image: busybox
      command: [sleep, "86400"]
      resources:
        limits: {temper.nri.io/cores: 3, cpu: 3, memory: 1Gi}
