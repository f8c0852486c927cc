apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "temper.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- $address := printf ":%d" (int .Values.metricsPort) }}
    {{- merge (dict "metricsAddress" $address) .Values.config | toYaml | nindent 4 }}
  profiles.yaml: |
    # One document each.
    {{- range $name, $profile := .Values.profiles }}
    ---
    {{- merge (dict "name" $name) $profile (dict "version" 1) | toYaml | nindent 4 }}
    {{- end }}
