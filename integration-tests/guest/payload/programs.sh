#!/bin/sh
# Copies the workloads to /usr, which containers mount. It runs again when a saved guest gets a new payload.
set -eu
cp --remove-destination /payload/load /usr/local/bin/
cp -r /payload/workloads /usr/local/share/
load calibrate
