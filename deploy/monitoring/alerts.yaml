# Prometheus rules. docs/operations.md says what to do when each fires.
# Only frontends report rubricd_slots, so the rules use it to distinguish them from workers.
groups:
  - name: rubricd
    rules:
      - alert: RubricdDown
        expr: absent(rubricd_slots)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No frontend is being scraped.
      - alert: RubricdNoWorkers
        expr: rubricd_workers == 0 and on (job, instance) rubricd_slots
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The frontend {{ $labels.instance }} has no worker.
      # A series starts with its first failure, which `increase` alone would miss. Its last value
      # is looked up over an hour, so that a missed scrape does not make it look new.
      - alert: RubricdResultsFailing
        expr: |
          sum by (code) (
            increase(rubricd_results_total{status=~"unavailable|deadline"}[10m]) > 0
            or (
              rubricd_results_total{status=~"unavailable|deadline"}
              unless rubricd_results_total == last_over_time(rubricd_results_total[1h] offset 10m)
            )
          )
        labels: {severity: critical}
        annotations:
          summary: Responses got no score, with the reason {{ $labels.code }}.
      # Rollouts that are cut off while thinking are normal early in a run.
      - alert: RubricdManyUnscorable
        expr: |
          sum(rate(rubricd_results_total{status="unscorable", code!="unclosed_thinking"}[15m]))
            / sum(rate(rubricd_results_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of responses are unscorable, and get the lowest reward.
      - alert: RubricdSlow
        expr: histogram_quantile(0.9, sum by (le) (rate(rubricd_result_seconds_bucket[15m]))) > 320
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of results take over 320 s.
      - alert: RubricdReplicaDown
        expr: min by (replica) (rubricd_replica_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Workers cannot use {{ $labels.replica }}.
      # A crashed pod leaves DNS, so workers stop reporting it. This metric is from kube-state-metrics.
      - alert: RubricdPodsUnavailable
        expr: kube_deployment_status_replicas_unavailable{deployment=~"rubricd-.+"} > 0
        for: 20m # allows for model start-up
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} has pods that are not ready."
      - alert: RubricdWorkersDying
        expr: max(increase(rubricd_worker_deaths_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Three or more workers were lost without a drain in half an hour.
      - alert: RubricdStoreFailing
        expr: sum(rate(rubricd_store_errors_total[2m])) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: Frontends cannot use the rubric store.
      - alert: RubricdRewardLogDropping
        expr: sum by (reason) (increase(rubricd_reward_log_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The reward log is losing records, with the reason {{ $labels.reason }}.
      - alert: RubricdRewardLogAtCap
        expr: sum(increase(rubricd_reward_log_deleted_files_total[6h])) > 0
        labels: {severity: info}
        annotations:
          summary: The reward log is at its size cap, and its oldest files are being deleted.
