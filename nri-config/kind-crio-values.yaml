# Chart values for kind-crio.yaml. CRI-O cannot start kube-proxy inside kind, so the API's service
# address leads nowhere. The only node runs the API server itself, so the plugin calls it directly.
hostNetwork: true
extraEnv:
  - {name: KUBERNETES_SERVICE_HOST, value: 127.0.0.1}
  - {name: KUBERNETES_SERVICE_PORT, value: "6443"}
