# Alert rules on the series of `stepdeck record --metrics-port`. Name this file in `rule_files`.
groups:
  - name: stepdeck-servers
    rules:
      - alert: StepdeckServerDown
        expr: stepdeck_server_up == 0
        for: 10m # a new pod is down while it loads its model
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.server }} does not answer the recorder"
          description: "The recorder's log says why."
      - alert: StepdeckServerRestarted
        expr: increase(stepdeck_server_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} has restarted"
          description: "It may have lost its policy. `stepdeck policy show` compares the servers."
      - alert: StepdeckSloBroken
        expr: >-
          rate(stepdeck_slo_broken_seconds_total[10m]) / rate(stepdeck_slo_seconds_total[10m]) > 0.25
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            {{ $labels.server }} broke "{{ $labels.limit }}" for
            {{ $value | humanizePercentage }} of the last 10 minutes
          description: "`stepdeck findings` gives the cause and the remedy."
      - alert: StepdeckFailure
        expr: stepdeck_finding{severity="failure"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.server }}: {{ $labels.finding }}"
          description: "`stepdeck findings` gives the evidence."
      - alert: StepdeckLastingFinding
        expr: stepdeck_finding{severity!="failure"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }}: {{ $labels.finding }}"
          description: "`stepdeck findings` gives the cause and the remedy."
  - name: stepdeck-recorder
    rules:
      - alert: StepdeckRecorderDown
        expr: >-
          group by (job, namespace) (last_over_time(stepdeck_recorder_info[1d]))
          unless group by (job, namespace) (stepdeck_recorder_info)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The recorder of job {{ $labels.job }} is gone, and with it every other alert"
          description: "Prometheus could scrape it within the last day, and now cannot."
      - alert: StepdeckRecorderUnhealthy
        expr: stepdeck_recorder_healthy == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The recorder at {{ $labels.instance }} cannot find servers, write or alert"
          description: "The recorder's log says which."
      - alert: StepdeckEventsMissed
        expr: increase(stepdeck_events_missed_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The history of {{ $labels.server }} has a gap"
          description: "Give the recorder more CPU or fewer servers, or the server a longer ring."
      - alert: StepdeckDiskFilling
        expr: stepdeck_disk_full_in_seconds < 86400
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: >-
            The history's disk at {{ $labels.instance }} is full in {{ $value | humanizeDuration }}
          description: "Give `record` --keep-steps or --retention-days, or a larger disk."
