# For promtool: half an hour in which everything goes wrong once, beside a target that is not ours.
rule_files: [../../deploy/helm/outboard/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="o", instance="gone"}'
        values: 1x5 0x25
      - series: 'outboard_max_leases{job="o", instance="gone", worker="caffe"}'
        values: 64x5
      - series: 'up{job="other", instance="b"}'
        values: 0x30
      - series: 'outboard_store_up{job="o", instance="a", worker="pytorch"}'
        values: 0x30
      - series: 'outboard_model_ready{job="o", instance="a", worker="pytorch", model="m"}'
        values: 0x30
      - series: 'outboard_model_requests_total{job="o", instance="a", worker="pytorch", model="m", outcome="success"}'
        values: 0+90x30
      - series: 'outboard_model_requests_total{job="o", instance="a", worker="pytorch", model="m", outcome="failure"}'
        values: 0+10x30
      - series: 'outboard_model_queue_seconds_bucket{job="o", instance="a", worker="pytorch", model="m", le="1.0"}'
        values: 0+10x30
      - series: 'outboard_model_queue_seconds_bucket{job="o", instance="a", worker="pytorch", model="m", le="2.5"}'
        values: 0+90x30
      - series: 'outboard_model_queue_seconds_bucket{job="o", instance="a", worker="pytorch", model="m", le="+Inf"}'
        values: 0+90x30
      - series: 'outboard_crashes_total{job="o", instance="a", worker="pytorch"}'
        values: 0+1x30
      - series: 'outboard_leases{job="o", instance="a", worker="pytorch"}'
        values: 60x30
      - series: 'outboard_max_leases{job="o", instance="a", worker="pytorch"}'
        values: 64x30
      - series: 'outboard_job_wait_seconds{job="o", instance="a", worker="pytorch"}'
        values: 3000+60x30
      - series: 'outboard_memory_kills_total{job="o", instance="a", worker="pytorch", by="budget"}'
        values: 0x20 1x10
      - series: 'outboard_reload_failed{job="o", instance="a", worker="pytorch", setting="--tokens"}'
        values: 1x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="OutboardOutOfMemory"}', value: 1}
          - {labels: '{alertname="OutboardReloadFailed"}', value: 1}
          - {labels: '{alertname="OutboardReplicaDown"}', value: 1}
          - {labels: '{alertname="OutboardStoreUnreachable"}', value: 1}
          - {labels: '{alertname="OutboardModelDown"}', value: 1}
          - {labels: '{alertname="OutboardModelFailing"}', value: 1}
          - {labels: '{alertname="OutboardModelQueueing"}', value: 1}
          - {labels: '{alertname="OutboardProcessesCrashing"}', value: 1}
          - {labels: '{alertname="OutboardLeasesNearlyFull"}', value: 1}
          - {labels: '{alertname="OutboardJobWaiting"}', value: 1}
