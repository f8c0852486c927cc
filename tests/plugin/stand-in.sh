#!/bin/sh
# Stands in for each tool that nri-config/try.sh calls. It logs the call, and finds NRI's socket if NRI_IS_ON is set.
echo "${0##*/} $*" >>calls
case "${0##*/} $*" in
  "minikube start") echo "on $MINIKUBE_CONTAINER_RUNTIME as $MINIKUBE_PROFILE" >>calls ;;
  *"test -S"*) [ -n "$NRI_IS_ON" ] ;;
esac
