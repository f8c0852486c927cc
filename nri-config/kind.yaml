kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: temper
containerdConfigPatches:
  - |
    [plugins."io.containerd.nri.v1.nri"]
      disable = false
