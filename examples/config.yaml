# /etc/temper/config.yaml for a shared cluster. Every key is optional; see docs/configuration.md.
version: 1
reservedCpus: 0-1
systemRequest: 500m
trustedNamespaces: [ml, "infra-*"]
rules:
  - match: {namespace: "ci-*"}
    set: {tier: background}
  - match: {namespace: ml, labels: {app: onnx}, container: server}
    set: {tier: critical, lendIdle: true}
