#!/usr/bin/env bash
# Builds the image, makes a local cluster, installs the chart and explains a first pod.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "$1" >&2
  exit 2
}

tool=${1:-} runtime=${2:-containerd}
runtime=${runtime/#crio/cri-o}
case $tool/$runtime in
  kind/containerd | minikube/containerd | minikube/cri-o) ;;
  kind/cri-o)
    [ -n "${KIND_NODE_IMAGE:-}" ] ||
      fail "kind's images have no CRI-O. Build one as nri-config/README.md says, and name it in KIND_NODE_IMAGE."
    ;;
  *) fail "usage: $0 kind|minikube [containerd|cri-o]" ;;
esac
for program in "$tool" helm kubectl; do
  command -v "$program" >/dev/null || fail "$program is not on PATH; install it first."
done

make dist
# Archives of other versions may be left in dist/, and the chart asks for this one.
version=$(sed -n 's/^appVersion: //p' packaging/chart/Chart.yaml)
archives=(dist/temper-nri-"$version"-*.oci.tar)
archive=${archives[0]}
values=()

start_kind() {
  local config=nri-config/kind.yaml
  [ "$runtime" = containerd ] || config=nri-config/kind-crio.yaml
  if ! grep -qx temper <<<"$(kind get clusters)"; then
    kind create cluster --config "$config" ${KIND_NODE_IMAGE:+--image "$KIND_NODE_IMAGE"}
  fi
  if [ "$runtime" = containerd ]; then
    kind load image-archive --name temper "$archive"
  else
    # `kind load` imports only into containerd. Podman shares CRI-O's store of images.
    "${KIND_EXPERIMENTAL_PROVIDER:-docker}" exec -i temper-control-plane podman load <"$archive"
    values=(--values nri-config/kind-crio-values.yaml)
  fi
  context=kind-temper
}

start_minikube() {
  export MINIKUBE_CONTAINER_RUNTIME=$runtime
  # shellcheck source=nri-config/minikube.env
  . nri-config/minikube.env
  minikube start
  # Current images have NRI on already, and older ones need it turned on.
  if ! minikube ssh 'sudo test -S /var/run/nri/nri.sock' 2>/dev/null; then
    # The container drivers mount /tmp noexec. minikube runs the kubelet from below this folder.
    local copy=/var/lib/minikube/temper
    minikube cp dist/temper "$copy"
    # The image holds both runtimes, so the installer is told which.
    minikube ssh "sudo chmod +x $copy && sudo $copy install --runtime $runtime --nri-only --yes"
  fi
  minikube image load "$archive"
  context=$MINIKUBE_PROFILE
}

if [ "$tool" = kind ]; then start_kind; else start_minikube; fi
helm upgrade --install temper packaging/chart --kube-context "$context" --namespace kube-system --wait "${values[@]}"
kubectl --context "$context" apply -f examples/first-pod.yaml
kubectl --context "$context" wait --for condition=Ready pod/first --timeout 2m
kubectl --context "$context" --namespace kube-system exec daemonset/temper -- temper explain first
