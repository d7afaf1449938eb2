rule_files: [../../monitoring/rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="pagecast", instance="a"}', values: 1x30}
      - {series: 'up{job="pagecast", instance="b"}', values: 0x30}
      - {series: 'pagecast_ready{job="pagecast", instance="a"}', values: 1x10 0x20}
      - {series: 'pagecast_stale{job="pagecast", instance="a"}', values: 0x20 1x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 9m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples:
          - {labels: '{alertname="PagecastDown"}', value: 1}
          - {labels: '{alertname="PagecastStale"}', value: 1}
