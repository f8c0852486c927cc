# A kind cluster of one node, on CRI-O: kind create cluster --config kind-crio.yaml --image IMAGE
# kind's own images have only containerd, so IMAGE is one that you built; see README.md.
# It needs CRI-O 1.30 or later, where NRI is on by default.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: temper
kubeadmConfigPatches:
  - |
    kind: InitConfiguration
    nodeRegistration: {criSocket: "unix:///run/crio/crio.sock"}
