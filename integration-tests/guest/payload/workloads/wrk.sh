#!/bin/sh
# Runs wrk against the benchmark's nginx. wrk gives up at once if that does not listen yet.
for _ in 1 2 3 4 5 6 7 8 9 10; do
  /usr/bin/wrk --threads 2 --connections 16 --duration 24h --script /usr/local/share/workloads/wrk.lua http://127.0.0.1:8080/
  /usr/bin/sleep 1
done
exit 1
