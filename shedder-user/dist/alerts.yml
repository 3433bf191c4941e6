# Prometheus alert rules for shedder. They assume that it is scraped by a job named "shedder".
groups:
  - name: shedder
    rules:
      - alert: ShedderSheddingForLong
        expr: avg_over_time(shedder_shedding[15m]) > 0.9 unless shedder_dry_run == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }}{{ with $labels.replica }} [{{ . }}]{{ end }} has been shedding for 15 minutes; it needs capacity or less load."
      - alert: ShedderOverCapacity
        expr: avg by (service) (shedder_load) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} has been asked for {{ $value | humanizePercentage }} of its capacity for 10 minutes; add replicas."
      - alert: ShedderP1Shed
        expr: rate(shedder_shed_total{tier="P1"}[2m]) > 0 or rate(shedder_requests_shed_total{tier="P1"}[2m]) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }}{{ with $labels.replica }} [{{ . }}]{{ end }} is refusing P1; `shedder top` shows the signal behind it."
      - alert: ShedderSignalUnknown
        expr: shedder_signal_known == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }}{{ with $labels.replica }} [{{ . }}]{{ end }} cannot read {{ $labels.signal }}; `shedder status` says why."
      - alert: ShedderBlind
        expr: shedder_blind == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No signal could show an overload of {{ $labels.service }}{{ with $labels.replica }} [{{ . }}]{{ end }}; `shedder status` has the fix."
      - alert: ShedderLittleHeadroom
        expr: shedder_headroom < 0.15 and shedder_headroom_age_seconds < 7 * 86400 unless shedder_shedding == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }}{{ with $labels.replica }} [{{ . }}]{{ end }} is within 15% of its last measured capacity."
      - alert: ShedderUnhelpful
        expr: avg_over_time(shedder_unhelpful[5m]) > 0.5
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Shedding does not help {{ $labels.service }}{{ with $labels.replica }} [{{ . }}]{{ end }}; `shedder status` says why."
      - alert: ShedderUnparsed
        expr: shedder_unparsed_share > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot parse many frames, which pass unjudged; see `shedder status`."
      - alert: ShedderDetached
        expr: shedder_attached == 0 or shedder_unfit == 1 or up{job="shedder"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not protected: the program is detached, the kernel refused it, or the daemon is down."
      - alert: ShedderTierInflation
        expr: |
          (sum without (tier) (rate(shedder_admitted_total{tier="P0"}[10m])) + rate(shedder_exempt_total[10m]))
            > (sum without (tier) (rate(shedder_admitted_total{tier!="P0"}[10m])
                + rate(shedder_shed_total[10m]) + rate(shedder_would_shed_total[10m])) + 1)
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Most connections to {{ $labels.service }}{{ with $labels.replica }} [{{ . }}]{{ end }} are P0 or exempt; see `shedder audit`."
      - alert: ShedderRetryStorm
        expr: |
          sum without (tier) (rate(shedder_retries_total[2m]))
            > (sum without (tier) (rate(shedder_admitted_total[2m]) + rate(shedder_shed_total[2m])) / 2 + 1)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Most attempts on {{ $labels.service }}{{ with $labels.replica }} [{{ . }}]{{ end }} are retransmissions; `reset` or `http-503` would end them."
