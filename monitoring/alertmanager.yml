# Add your own receivers here. Until then, alerts show in Alertmanager's own page.
route:
  receiver: nobody
  group_by: [alertname, page]
receivers:
  - name: nobody
