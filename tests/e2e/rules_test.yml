# For `promtool test rules`. Each alert must fire for its cause, and for nothing else.
rule_files: [../../monitoring/rules.yml]
evaluation_interval: 1m

tests:
  - name: a healthy daemon whose routing is skewed, and at times idle or thin, raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="moed"}', values: 1x180}
      - {series: moed_ready, values: 0x10 1x169}
      - {series: moed_start_time_seconds, values: 1x160 2x19}
      - {series: moed_requests_running, values: 1x180}
      - {series: moed_tokens_total, values: 0+100x180}
      - {series: 'moed_requests_total{model="m", status="completed"}', values: 0+1000x180}
      - {series: 'moed_requests_total{model="m", status="invalid"}', values: 0+500x180}
      - {series: 'moed_requests_total{model="m", status="expired"}', values: 0+1x180}
      - {series: 'moed_requests_total{model="m", status="failed"}', values: 0x180}
      - {series: 'moed_uploads_total{status="error"}', values: 0x176 1x3}
      - {series: 'moed_changes_total{status="ok"}', values: 0+1x180}
      - {series: 'moed_layer_imbalance{model="m", layer="0"}', values: 0.9x99 0x39 1.7x40}
      - {series: 'moed_layer_chance_imbalance{model="m", layer="0"}', values: 0.05x99 0x39 1.2x40}
      - {series: 'moed_layer_z_loss{model="m", layer="0"}', values: 10x99 _x40 30x40}
      - {series: 'moed_layer_imbalance{model="m", layer="1"}', values: 0.5x99 0.7x80}
      - {series: 'moed_layer_chance_imbalance{model="m", layer="1"}', values: 0.05x180}
      - {series: 'moed_layer_z_loss{model="m", layer="1"}', values: 10x99 15x80}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: []}

  - name: faults of the service
    interval: 1m
    input_series:
      - {series: 'up{job="moed", instance="a"}', values: 1x29 0x10}
      - {series: 'up{job="other", instance="a"}', values: 0x40}
      - {series: 'moed_ready{instance="b"}', values: 0x40}
      - {series: 'moed_start_time_seconds{instance="c"}', values: 1x14 2x4 3x4 4x15}
      - {series: 'moed_requests_running{instance="d"}', values: 1x40}
      - {series: 'moed_tokens_total{instance="d"}', values: 0+5x30 150x9}
      - {series: 'moed_requests_total{instance="e", model="m", status="failed"}', values: 0x38 1x1}
      - {series: 'moed_requests_total{instance="f", model="m", status="completed"}', values: 0+90x40}
      - {series: 'moed_requests_total{instance="f", model="m", status="overloaded"}', values: 0+10x40}
      - {series: 'moed_changes_total{instance="g", status="error"}', values: 0x34 1x5}
      - {series: 'moed_uploads_total{instance="h", status="error"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="MoedDown", instance="a"}', value: 1}
          - {labels: '{alertname="MoedNotReady", instance="b"}', value: 1}
          - {labels: '{alertname="MoedRestarting", instance="c"}', value: 1}
          - {labels: '{alertname="MoedStalled", instance="d"}', value: 1}
          - {labels: '{alertname="MoedRequestsFailing", instance="e"}', value: 1}
          - {labels: '{alertname="MoedOverloaded", instance="f"}', value: 1}
          - {labels: '{alertname="MoedChangeFailed", instance="g"}', value: 1}
          - {labels: '{alertname="MoedUploadsFailing", instance="h"}', value: 1}

  - name: after two hours, one router collapses, one turns uniform, and the logits of a third grow
    interval: 1m
    input_series:
      - {series: 'moed_layer_imbalance{model="m", layer="0"}', values: 0.6x119 1.7x40}
      - {series: 'moed_layer_imbalance{model="m", layer="1"}', values: 0.6x119 0.05x40}
      - {series: 'moed_layer_imbalance{model="m", layer="2"}', values: 0.6x160}
      - {series: 'moed_layer_chance_imbalance{model="m", layer="0"}', values: 0.05x160}
      - {series: 'moed_layer_chance_imbalance{model="m", layer="1"}', values: 0.05x160}
      - {series: 'moed_layer_chance_imbalance{model="m", layer="2"}', values: 0.05x160}
      - {series: 'moed_layer_z_loss{model="m", layer="2"}', values: 10x119 40x40}
    alert_rule_test:
      - {alertname: MoedRoutingChanged, eval_time: 2h, exp_alerts: []}
      - alertname: MoedRoutingChanged
        eval_time: 160m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: Routing is much more or less even than usual in 2 layers of m
              description: The traffic, an adapter or the weights have changed. `moectl top` shows the experts' load.
      - alertname: MoedRouterLogitsChanged
        eval_time: 160m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: The z-loss has doubled or halved in 1 layers of m
              description: The routers' inputs or weights have changed, perhaps through an adapter that diverges.
