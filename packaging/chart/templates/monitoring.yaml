{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "temper.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: temper-nri}
  podMetricsEndpoints:
    # namespace, pod and container are the measured container's, not the plugin's.
    - honorLabels: true
      {{- if not .Values.hostNetwork }}
      port: metrics
      {{- end }}
      {{- with .Values.monitoring.interval }}
      interval: {{ . }}
      {{- end }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        {{- if .Values.hostNetwork }}
        # The pod declares no port. The second rule is for an IPv6 address.
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "${1}:{{ .Values.metricsPort }}"}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[${1}]:{{ .Values.metricsPort }}"}
        {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "temper.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: temper-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ include "temper.labels" (list .Values.commonLabels (dict "grafana_dashboard" "1")) }}
data:
  temper.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
