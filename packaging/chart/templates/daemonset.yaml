apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "temper.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: temper-nri}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  minReadySeconds: 10
  template:
    metadata:
      labels: {app.kubernetes.io/name: temper-nri}
    spec:
      serviceAccountName: temper
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
        {{- range $key, $value := omit .Values.nodeSelector "kubernetes.io/os" }}
        {{ $key | quote }}: {{ $value | quote }}
        {{- end }}
      # To read other containers' threads, and to name them to the scheduler.
      hostPID: true
      hostNetwork: {{ .Values.hostNetwork }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: temper
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --scheduler={{ .Values.scheduler }}, --node-name=$(NODE_NAME), --daemon-set=temper]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: {{ .Values.metricsPort }}}
          lifecycle:
            preStop:
              exec: {command: [/usr/bin/temper, pre-stop]}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities: {drop: [ALL], add: [BPF, PERFMON]}
          volumeMounts:
            - {name: config, mountPath: /etc/temper, readOnly: true}
            - {name: nri, mountPath: /var/run/nri, readOnly: true}
            # For the fallback's weights, and for cpusets that no reply carries.
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: run, mountPath: /run/temper}
            - {name: safe-mode, mountPath: /var/lib/temper}
            {{- if .Values.paths.kubelet }}
            - {name: cpu-policy, mountPath: /var/lib/kubelet/cpu_manager_state, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: temper
            items:
              - {key: config.yaml, path: config.yaml}
              - {key: profiles.yaml, path: profiles/profiles.yaml}
        - name: nri
          hostPath: {path: {{ quote .Values.paths.nri }}, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: run
          hostPath: {path: /run/temper, type: DirectoryOrCreate}
        - name: safe-mode
          hostPath: {path: /var/lib/temper, type: DirectoryOrCreate}
        {{- with .Values.paths.kubelet }}
        - name: cpu-policy
          hostPath: {path: "{{ . }}/cpu_manager_state", type: File}
        {{- end }}
