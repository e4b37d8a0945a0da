# Alert rules for synrace. They expect its scrape job to be named "synrace".
groups:
  - name: synrace
    rules:
      - alert: SynraceAgentDown
        expr: up{job="synrace"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "synrace on {{ $labels.instance }} does not answer"
          description: "Traffic still flows, but links and quotas are not watched. See `systemctl status synrace`."

      - alert: SynraceAllLinksDown
        expr: max without (wan) (synrace_link_up) == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Every link of {{ $labels.instance }} is down"
          description: "`synrace status` gives each link's reason."

      - alert: SynraceLinkDown
        expr: synrace_link_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.wan }} on {{ $labels.instance }} is down"
          description: "`synrace status` gives the reason."

      - alert: SynraceLinkFlapping
        expr: changes(synrace_link_up[15m]) >= 6
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.wan }} on {{ $labels.instance }} keeps going down"
          description: "The agent's log has the reason for each fall."

      - alert: SynraceLinkDegraded
        expr: synrace_link_degraded == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.wan }} on {{ $labels.instance }} is past a limit on loss or delay"
          description: "`synrace status` says which."

      - alert: SynraceLinkDemoted
        expr: synrace_link_demoted == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.wan }} on {{ $labels.instance }} completes handshakes but carries little"
          description: "Look for a captive portal or a carrier's proxy."

      - alert: SynraceProtocolFailing
        expr: synrace_link_protocol_failing == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.wan }} on {{ $labels.instance }} is alive, but {{ $labels.protocol }} fails on it"
          description: "`synrace status` says how. Ask the provider, or look at the modem's firewall."

      - alert: SynraceStandingQueue
        expr: quantile_over_time(0.5, synrace_queueing_delay_seconds[10m]) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Packets wait {{ $value | humanizeDuration }} in the queue of {{ $labels.wan }} on {{ $labels.instance }}"
          description: "Calls on it suffer. Shape the link with CAKE, as docs/calls.md shows."

      - alert: SynraceQuotaNearlyUsed
        expr: synrace_quota_used_bytes / synrace_quota_bytes >= 0.8 < 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.wan }} on {{ $labels.instance }} has used {{ $value | humanizePercentage }} of its quota"
          description: "`synrace status` shows when the count starts afresh."

      - alert: SynraceQuotaExhausted
        expr: synrace_quota_exhausted == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.wan }} on {{ $labels.instance }} has used up its quota"
          description: "Its quota_action applies until the reset day, or until the quota is raised."

      - alert: SynraceQuotaFileProblem
        expr: synrace_quota_file_ok == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read or save its quotas' counts"
          description: "`synrace status` gives the cause and the cure."

      - alert: SynraceFlowTableNearlyFull
        expr: synrace_flows / synrace_max_flows > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The flow table of {{ $labels.instance }} is nearly full"
          description: "Raise max_flows, or look for the cause with `synrace flows`."

      - alert: SynraceFlowsRefused
        expr: rate(synrace_drops_total{reason=~"table_full|no_port|no_link|bond_down"}[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is turning new flows away ({{ $labels.reason }})"
          description: "The reference explains each reason."

      - alert: SynraceEventsLost
        expr: rate(synrace_events_lost_total[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot keep up with the datapath"
          description: "Head starts and handshake times suffer. Look for a flood of connections, or a starved CPU."

      - alert: SynraceBondDown
        expr: synrace_bond_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has lost its bond with {{ $labels.peer }}"
          description: "`synrace status` gives each subtunnel's reason."

      - alert: SynraceSubtunnelDown
        expr: synrace_subtunnel_up == 0 and ignoring (wan) synrace_bond_up == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The bond of {{ $labels.instance }} goes without {{ $labels.wan }}"
          description: "If the link itself is up, look for something on it that blocks UDP to the hub."
