{{- if .Values.priorityClasses.create }}
{{- range $tier, $value := .Values.priorityClasses.values }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: temper-{{ $tier }}
  labels: {{ include "temper.labels" (list $.Values.commonLabels) }}
  # A pod that names a missing class cannot be created.
  annotations: {helm.sh/resource-policy: keep}
value: {{ int $value }}
preemptionPolicy: Never
description: The CPU tier {{ $tier }}.
{{- end }}
{{- end }}
