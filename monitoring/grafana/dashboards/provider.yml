apiVersion: 1
providers:
  - {name: pagecast, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
