groups:
  - name: pagecast
    rules:
      - alert: PagecastDown
        expr: max by (job) (up{job="pagecast"}) == 0 or max by (job) (pagecast_ready) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No worker runs the model, so no traffic alert can fire."
      - alert: PagecastStale
        expr: max by (job) (pagecast_stale) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Buckets have stopped closing. The input has stalled, or a partition holds the watermark back."
      - alert: PagecastFallingBehind
        expr: max by (job) (pagecast_lag_records) > 100000 and max by (job) (deriv(pagecast_lag_records[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The lag on the input topic keeps growing. Add a worker."
      - alert: PagecastRejectsRecords
        expr: sum by (job) (rate(pagecast_records_rejected_total[15m])) > 0.01 * sum by (job) (rate(pagecast_records_read_total[15m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the records are rejected. The rejected output says why."
      - alert: PagecastLostRecords
        expr: max by (job) (increase(pagecast_records_lost_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "The broker deleted records before they were read. Give the topic a longer retention."
      - alert: PagecastHookFailing
        expr: max by (job, hook) (pagecast_hook_failing) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Alerts are not getting through to the hook {{ $labels.hook }}."
      - alert: PagecastAlertRefused
        expr: max by (job) (increase(pagecast_alerts_refused_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A hook refused an alert for good. The log says which."
      - alert: PagecastOpenIncident
        expr: max by (job, kind) (pagecast_open_incidents) > 0
        labels: {severity: info}
        annotations:
          summary: "A {{ $labels.kind }} incident is open. A hook of pagecast tells more."
