image:
  # The name inside the archive from `make dist`. Push it to your registry, and name that here.
  repository: localhost/temper-nri
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The config file: see docs/configuration.md. A change reaches running pods without a restart.
config: {}

# Profiles by name, each without its `name`: see docs/profiles.md.
profiles: {}

# auto, required or off.
scheduler: auto

# For a canary. A node that stops matching gets all its CPUs back.
nodeSelector: {}
maxUnavailable: 10%

# The plugin counts as the system whatever it requests, so a CPU limit would mean nothing.
resources:
  requests: {cpu: 10m, memory: 64Mi}

# Lets it start before the node's network plugin does. The metrics port is then the node's.
hostNetwork: false
metricsPort: 9477

paths:
  nri: /var/run/nri
  # Only cpu_manager_state is mounted from it. "" mounts nothing.
  kubelet: /var/lib/kubelet

priorityClasses:
  create: true
  # Kubernetes cannot change a class's value. None is below the cluster autoscaler's cut-off of -10.
  values: {critical: 2000, high: 1000, normal: 0, low: -5, background: -10}

# Holds the plugin to its own node's two labels. Skipped before Kubernetes 1.30.
admissionPolicy: true

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  labels: {}
