# Prometheus rules. The chart installs them with alerts.enabled, and rule_files takes them as they are.
groups:
  - name: outboard
    rules:
      - alert: OutboardReplicaDown
        expr: up == 0 and on (job, instance) last_over_time(outboard_max_leases[1h])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped answering. Read its log."

      - alert: OutboardStoreUnreachable
        expr: outboard_store_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot read the store, so publishing and jobs wait.
            'outboard status' gives the cause.

      - alert: OutboardModelDown
        expr: max by (job, worker, model) (outboard_model_ready) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No replica can serve {{ $labels.model }}. 'outboard status' gives the cause."

      - alert: OutboardModelFailing
        expr: >-
          sum by (job, worker, model) (rate(outboard_model_requests_total{outcome="failure"}[5m]))
          / sum by (job, worker, model) (rate(outboard_model_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail.
            The log names the callers and the reasons.

      - alert: OutboardModelQueueing
        expr: >-
          histogram_quantile(0.9,
          sum by (le, job, worker, model) (rate(outboard_model_queue_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} wait over a second. Add instances or replicas."

      - alert: OutboardProcessesCrashing
        expr: increase(outboard_crashes_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Runtime processes keep dying on {{ $labels.instance }}. The log names them."

      - alert: OutboardOutOfMemory
        expr: sum by (job, instance, worker) (increase(outboard_memory_kills_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A process on {{ $labels.instance }} was killed for memory. The log names it."

      - alert: OutboardReloadFailed
        expr: outboard_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot read the new file of {{ $labels.setting }}, so an older
            one still applies. The log says why.

      - alert: OutboardLeasesNearlyFull
        expr: >-
          sum by (job, worker) (outboard_leases) / sum by (job, worker) (outboard_max_leases) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.worker }} worker has few leases left. 'outboard leases list' shows who
            holds them.

      - alert: OutboardJobWaiting
        expr: max by (job, worker) (outboard_job_wait_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "A job has waited an hour for a slot. Add replicas, or raise --job-slots."
