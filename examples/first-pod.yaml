# The least that a pod needs to own a core.
apiVersion: v1
kind: Pod
metadata: {name: first}
spec:
  priorityClassName: temper-critical
  containers:
    - name: main
      image: busybox
      command: [sleep, "86400"]
      resources:
        requests: {cpu: "1"}
