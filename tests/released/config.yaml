# Every key, in the spellings that the release accepts.
version: 1
mode: Full
reservedCpus: [0, 4-5]
systemRequest: 0.25
trustedNamespaces: [ml, "infra-*"]
metricsAddress: 127.0.0.1:0
sandboxedRuntimes: firecracker*
bindMemory: true
fallback: idle
rules:
  - match: {namespace: "ci-*"}
    set: {tier: background}
  - match: {namespace: [web, shop], labels: {app: cart, track: stable}, container: "serv?r"}
    set: {tier: critical, profile: server, threads: 3, placement: grouped, lendIdle: true}
  - match: {image: "*/agent:*"}
    set: {ignore: true}
  - match: {priorityClass: nightly}
    set: {tier: low}
  - match: {priority: {min: 5000, max: 6000}}
    set: {tier: high}
