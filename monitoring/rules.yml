# Prometheus rules for moed, which expect its scrape job to be named "moed". docs/monitoring.md explains them.
groups:
  - name: moed-service
    rules:
      - alert: MoedDown
        expr: up{job="moed"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "moed on {{ $labels.instance }} does not answer"
          description: Run `systemctl status moed` and `moectl doctor` on that host.

      - alert: MoedNotReady
        expr: moed_ready == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "moed on {{ $labels.instance }} is still loading or stopping"
          description: Its clients are waiting. `systemctl status moed` shows which layer it is loading.

      - alert: MoedRestarting
        expr: changes(moed_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "moed on {{ $labels.instance }} has started {{ $value }} times in 30 minutes"
          description: Its log names the cause, such as a GPU fault or a lack of memory.

      - alert: MoedStalled
        expr: moed_requests_running > 0 and increase(moed_tokens_total[2m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A batch of moed on {{ $labels.instance }} does not end"
          description: The device or its driver may hang.

      - alert: MoedRequestsFailing
        expr: sum without (status) (rate(moed_requests_total{status="failed"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Requests for {{ $labels.model }} are failing within moed on {{ $labels.instance }}"
          description: The clients are not at fault. The daemon's log names the cause.

      - alert: MoedOverloaded
        expr: |
          sum without (status) (rate(moed_requests_total{status=~"overloaded|expired"}[5m]))
            / sum without (status) (rate(moed_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} are refused or too late"
          description: "`sudo moectl top` shows which clients take the time."

      - alert: MoedChangeFailed
        expr: increase(moed_changes_total{status="error"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A load, unload or reload has failed on {{ $labels.instance }}"
          description: The daemon still serves what it did before. Its log names the cause.

      - alert: MoedUploadsFailing
        expr: increase(moed_uploads_total{status="error"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "moed on {{ $labels.instance }} keeps refusing clients' adapters"
          description: The clients are told why. If it is the quota, raise --max-upload-mib.

  # A healthy router is far from even, and each layer in its own way. So these compare a layer with its own past.
  - name: moed-routing
    rules:
      # Chance adds its variance to the router's. A sample counts only if there were tokens enough to tell them apart.
      - record: moed:layer_skew
        expr: |
          sqrt(clamp_min(moed_layer_imbalance ^ 2 - moed_layer_chance_imbalance ^ 2, 0))
            and 0 < moed_layer_chance_imbalance < 0.25

      - record: moed:layer_skew:usual
        expr: |
          avg_over_time(moed:layer_skew[1d] offset 1h) and count_over_time(moed:layer_skew[1d] offset 1h) >= 30

      - record: moed:layer_z_loss:usual
        expr: avg_over_time(moed_layer_z_loss[1d] offset 1h) and moed:layer_skew:usual

      - alert: MoedRoutingChanged
        expr: |
          count without (layer) (
            abs(avg_over_time(moed:layer_skew[15m]) - moed:layer_skew:usual) > 0.1 + 0.5 * moed:layer_skew:usual
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Routing is much more or less even than usual in {{ $value }} layers of {{ $labels.model }}"
          description: The traffic, an adapter or the weights have changed. `moectl top` shows the experts' load.

      - alert: MoedRouterLogitsChanged
        expr: |
          count without (layer) (
            abs(ln(avg_over_time(moed_layer_z_loss[15m]) / moed:layer_z_loss:usual)) > 0.7 and moed:layer_skew
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The z-loss has doubled or halved in {{ $value }} layers of {{ $labels.model }}"
          description: The routers' inputs or weights have changed, perhaps through an adapter that diverges.
