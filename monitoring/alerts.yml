# Prometheus alert rules. docs/operations.md explains the metrics.
groups:
  - name: tower-stampede
    rules:
      - alert: StampedeRedisDown
        expr: stampede_redis_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} is without Redis, and does not hear of other nodes' invalidations"

      - alert: StampedeInvalidationsPending
        expr: min_over_time(stampede_pending_invalidations[5m]) > 0 and stampede_redis_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Other nodes have not heard of the invalidations of {{ $labels.name }} on {{ $labels.instance }}, and a restart would lose them"

      - alert: StampedeRedisProblems
        expr: sum by (job, name, kind) (rate(stampede_redis_problems_total{kind=~"error|unusable-value|overflow"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} keeps reporting {{ $labels.kind }}; its log has the cure"

      - alert: StampedeCircuitOpen
        expr: sum by (job, name) (rate(stampede_circuit_rejected_total[2m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "An open circuit of {{ $labels.name }} is rejecting calls"

      - alert: StampedeShedding
        expr: sum by (job, name) (rate(stampede_shed_total[2m])) > 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The limit {{ $labels.name }} sheds {{ $value | humanize }} calls a second"

      - alert: StampedeLoadsFailing
        expr: sum by (job, name) (rate(stampede_failed_loads_total[5m])) / sum by (job, name) (rate(stampede_loads_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of the loads of {{ $labels.name }} fail, which stale copies may be hiding"

      - alert: StampedeSwitchedOff
        expr: stampede_enabled == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} is still switched off"

      - alert: StampedeWriteBehindFailing
        expr: rate(stampede_write_behind_failures_total[5m]) > 0 and stampede_write_behind_pending > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The sink of {{ $labels.journal }} is not taking its writes"
