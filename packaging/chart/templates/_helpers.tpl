{{/* Names are fixed: a node takes one plugin, so a cluster takes one release. */}}
{{- define "temper.metadata" -}}
name: temper
namespace: {{ .Release.Namespace }}
labels: {app.kubernetes.io/name: temper-nri}
{{- end }}

{{- define "temper.clusterMetadata" -}}
name: temper
labels: {app.kubernetes.io/name: temper-nri}
{{- end }}

{{- define "temper.monitoringMetadata" -}}
name: temper
namespace: {{ .Release.Namespace }}
labels: {{ merge (dict "app.kubernetes.io/name" "temper-nri") .Values.monitoring.labels | toJson }}
{{- end }}
