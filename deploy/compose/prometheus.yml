scrape_configs:
  - job_name: gradchord
    scrape_interval: 5s
    authorization: {credentials_file: /run/secrets/metrics_token}
    static_configs:
      - targets: ["127.0.0.1:8080"]
