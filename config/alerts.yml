# Example alert rules for Prometheus. Name this file under `rule_files`, and the daemons' job "iserd".
# docs/metrics.md explains the series. `iserd status` on the host gives the details and the next step.
groups:
  - name: iserd
    rules:
      - alert: IserdUnreachable
        expr: up{job="iserd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "iserd on {{ $labels.instance }} does not answer"

      # These two use `for`, since the start of a reactor's stall moves with each scrape.
      - alert: IserdExportUnhealthy
        expr: iserd_problem_start_time_seconds{part=~"export|device"}
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "I/O on export {{ $labels.export }} of {{ $labels.instance }} fails or waits: {{ $labels.cause }}"

      - alert: IserdLunUnhealthy
        expr: iserd_problem_start_time_seconds{part="lun"}
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "LUN {{ $labels.lun }} of {{ $labels.target }} on {{ $labels.instance }}: {{ $labels.cause }}"

      # The export may still work, through its other paths.
      - alert: IserdPathUnhealthy
        expr: time() - iserd_problem_start_time_seconds{part="path"} > 120
        labels: {severity: warning}
        annotations:
          summary: "Path {{ $labels.url }} of export {{ $labels.export }} on {{ $labels.instance }}: {{ $labels.cause }}"

      # A path that is never down for long escapes the rule above.
      - alert: IserdPathFlapping
        expr: increase(iserd_path_reconnects_total[15m]) > 5 unless iserd_path_disabled == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing its session to {{ $labels.target }} at {{ $labels.portal }}"

      - alert: IserdPortalUnhealthy
        expr: time() - iserd_problem_start_time_seconds{part=~"portal|discovery|discovered_target"} > 120
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.url }} ({{ $labels.part }}) is down on {{ $labels.instance }}"

      - alert: IserdTargetRefusesLogins
        expr: time() - iserd_problem_start_time_seconds{part="target"} > 120
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} lacks a secret, and refuses logins"

      - alert: IserdLimitReached
        expr: iserd_problem_start_time_seconds{cause="limit_reached"}
        labels: {severity: warning}
        annotations:
          summary: "iserd on {{ $labels.instance }} has reached a limit, and refuses work"

      # These can be over between two scrapes, and a file system has still seen the errors.
      - alert: IserdIoFailedRecently
        expr: time() - iserd_problem_end_time_seconds{cause=~"bad_block|io_error|store_full|write_protected|reservation_conflict"} < 3600
        labels: {severity: warning}
        annotations:
          summary: "I/O on {{ $labels.export }}{{ $labels.target }} of {{ $labels.instance }} failed in the last hour: {{ $labels.cause }}"
