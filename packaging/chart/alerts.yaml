groups:
  - name: temper
    rules:
      - alert: TemperAbsent
        expr: absent(temper_ready)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "No node reports temper's metrics; check the DaemonSet and the PodMonitor"}
      - alert: TemperDown
        # The Prometheus Operator names a PodMonitor's job NAMESPACE/NAME.
        expr: up{job=~"(.+/)?temper"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "temper on {{ $labels.node }} does not answer, so tiers may not be enforced there"}
      - alert: TemperNotReady
        expr: temper_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "temper on {{ $labels.node }} is not synchronized with the runtime; see its log"}
      - alert: TemperInSafeMode
        expr: temper_safe_mode == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.node }} is in safe mode, and enforces nothing"}
      - alert: TemperInFallback
        expr: temper_scheduler_state{state="fallback"} == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.node }} enforces tiers with cgroup weights only; run temper doctor"}
      - alert: TemperSchedulerEjected
        expr: increase(temper_scheduler_ejections_total[30m]) > 2
        labels: {severity: warning}
        annotations: {summary: "The kernel on {{ $labels.node }} keeps ejecting the scheduler; see temper status"}
      - alert: TemperHasProblems
        expr: temper_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "temper status on {{ $labels.node }} lists a problem"}
      - alert: TemperContainerThrottled
        expr: >-
          rate(temper_container_cpu_throttled_periods_total[5m]) / rate(temper_container_cpu_periods_total[5m]) > 0.25
          and on (namespace, pod, container) temper_container_tier{tier=~"critical|high"}
        for: 15m
        labels: {severity: info}
        annotations: {summary: "The CPU limit of {{ $labels.namespace }}/{{ $labels.pod }} is holding it back"}
      - alert: TemperContainerDemoted
        expr: temper_container_finding{finding="demoted"} == 1
        for: 15m
        labels: {severity: info}
        annotations: {summary: "{{ $labels.namespace }}/{{ $labels.pod }} has fewer cores than it wants; run temper explain"}
