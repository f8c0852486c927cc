# Each pod depends on one annotation, PriorityClass, or rule of config.yaml.
---
apiVersion: v1
kind: Pod
metadata:
  name: scopes
  namespace: ml
  annotations:
    tier.temper.nri.io: low
    tier.temper.nri.io/pod: High
    tier.temper.nri.io/container.sidecar: normal
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
    - {name: sidecar, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: profiled
  namespace: ml
  annotations:
    tier.temper.nri.io: critical
    profile.temper.nri.io: onnx
    threads.temper.nri.io: "2"
    profile.temper.nri.io/container.other: none
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 1}}}
    - {name: other, image: "example.com/app:1", resources: {requests: {cpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: confined
  namespace: ml
  annotations:
    tier.temper.nri.io: critical
    placement.temper.nri.io: confined
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: grouped
  namespace: ml
  annotations:
    tier.temper.nri.io: critical
    placement.temper.nri.io: grouped
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: open
  namespace: ml
  annotations:
    tier.temper.nri.io: critical
    placement.temper.nri.io: open
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: lender
  namespace: ml
  annotations:
    tier.temper.nri.io: critical
    lend-idle.temper.nri.io: "true"
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: borrower
  namespace: ml
  annotations:
    tier.temper.nri.io: background
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: ignored
  namespace: ml
  annotations:
    ignore.temper.nri.io: "true"
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: trusted
  namespace: infra-dns
  annotations:
    tier.temper.nri.io: high
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: untrusted
  namespace: web
  annotations:
    tier.temper.nri.io: high
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: temper-critical
  namespace: ml
spec:
  priorityClassName: temper-critical
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: temper-high
  namespace: ml
spec:
  priorityClassName: temper-high
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: temper-low
  namespace: ml
spec:
  priorityClassName: temper-low
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: temper-background
  namespace: ml
spec:
  priorityClassName: temper-background
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: system-node-critical
  namespace: ml
spec:
  priorityClassName: system-node-critical
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: system-cluster-critical
  namespace: ml
spec:
  priorityClassName: system-cluster-critical
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: temper-normal
  namespace: ml
spec:
  priorityClassName: temper-normal
  containers:
    - {name: main, image: "example.com/app:1"}
---
apiVersion: v1
kind: Pod
metadata:
  name: best-effort
  namespace: ml
spec:
  containers:
    - {name: main, image: "example.com/app:1"}
---
apiVersion: v1
kind: Pod
metadata:
  name: rule-namespace
  namespace: ci-7
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rule-labels
  namespace: shop
  labels: {app: cart, track: stable}
spec:
  containers:
    - {name: server, image: "example.com/app:1", resources: {requests: {cpu: 2}}}
    - {name: proxy, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rule-labels-differ
  namespace: shop
  labels: {app: cart}
spec:
  containers:
    - {name: server, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rule-image
  namespace: ml
spec:
  containers:
    - {name: main, image: "example.com/agent:2", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rule-class
  namespace: ml
spec:
  priorityClassName: nightly
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rule-priority
  namespace: ml
spec:
  priority: 5500
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rule-priority-above
  namespace: ml
spec:
  priority: 6001
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 100m}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: sandboxed
  namespace: ml
  annotations:
    tier.temper.nri.io: critical
spec:
  runtimeClassName: firecracker-v1
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 1}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: own-profile
  namespace: ml
  annotations:
    tier.temper.nri.io: critical
    profile.temper.nri.io: pair
spec:
  containers:
    - {name: main, image: "example.com/app:1", resources: {requests: {cpu: 1}}}
