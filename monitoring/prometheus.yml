# A whole Prometheus config for one daemon that was started with --metrics 9466.
global:
  scrape_interval: 10s # the default of --recent-ms, so that the routing figures cover all tokens
  evaluation_interval: 1m

rule_files:
  - rules.yml

scrape_configs:
  - job_name: moed
    static_configs:
      - targets: [127.0.0.1:9466]
