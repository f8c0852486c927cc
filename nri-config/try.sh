#!/usr/bin/env bash
# From nothing to a protected pod on a laptop: try.sh kind | minikube
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-} in
  kind)
    make dist
    kind create cluster --config nri-config/kind.yaml
    kind load image-archive --name temper dist/temper-nri-*.oci.tar
    context=kind-temper
    ;;
  minikube)
    make dist
    minikube start --profile temper --container-runtime containerd --cpus 4
    minikube --profile temper cp dist/temper /tmp/temper
    minikube --profile temper ssh 'sudo chmod +x /tmp/temper && sudo /tmp/temper install --nri-only --yes'
    minikube --profile temper image load dist/temper-nri-*.oci.tar
    context=temper
    ;;
  *) echo "usage: $0 kind | minikube" >&2 && exit 2 ;;
esac

helm install temper packaging/chart --kube-context "$context" --namespace kube-system --wait
kubectl --context "$context" apply -f examples/first-pod.yaml
kubectl --context "$context" wait --for condition=Ready pod/first --timeout 2m
kubectl --context "$context" --namespace kube-system exec daemonset/temper -- temper explain first
