# A kind cluster of one node, with NRI on in containerd: kind create cluster --config kind.yaml
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: temper
# Older node images have containerd 1.7, where NRI is off by default.
containerdConfigPatches:
  - |
    [plugins."io.containerd.nri.v1.nri"]
      disable = false
