# For `promtool test rules`: each alert stays quiet, and fires. Samples are a minute apart.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{instance="router",job="synrace"}', values: 1 0 1 1 0x5 }
      - { series: 'up{instance="router",job="other"}', values: 0x9 }
    alert_rule_test:
      - { alertname: SynraceAgentDown, eval_time: 2m, exp_alerts: [] }
      - { alertname: SynraceAgentDown, eval_time: 5m, exp_alerts: [] }
      - alertname: SynraceAgentDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, instance: router, job: synrace }
            exp_annotations:
              summary: "synrace on router does not answer"
              description: "Traffic still flows, but links and quotas are not watched. See `systemctl status synrace`."

  - interval: 1m
    input_series:
      - { series: 'synrace_link_up{instance="router",wan="wan1"}', values: 0x9 }
      - { series: 'synrace_link_up{instance="router",wan="wan2"}', values: 1x3 0x5 }
    alert_rule_test:
      - { alertname: SynraceAllLinksDown, eval_time: 3m, exp_alerts: [] }
      - alertname: SynraceAllLinksDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, instance: router }
            exp_annotations:
              summary: "Every link of router is down"
              description: "`synrace status` gives each link's reason."

  - interval: 1m
    input_series:
      - { series: 'synrace_link_up{instance="router",wan="wan1"}', values: 1 0 1 1 0x5 }
      - { series: 'synrace_link_up{instance="router",wan="wan2"}', values: 1x9 }
    alert_rule_test:
      - { alertname: SynraceLinkDown, eval_time: 2m, exp_alerts: [] }
      - { alertname: SynraceLinkDown, eval_time: 5m, exp_alerts: [] }
      - alertname: SynraceLinkDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, wan: wan1 }
            exp_annotations:
              summary: "wan1 on router is down"
              description: "`synrace status` gives the reason."

  - interval: 1m
    input_series:
      - { series: 'synrace_link_up{instance="router",wan="wan1"}', values: 1 0 1 0 1 0 1x30 }
    alert_rule_test:
      - { alertname: SynraceLinkFlapping, eval_time: 4m, exp_alerts: [] }
      - { alertname: SynraceLinkFlapping, eval_time: 25m, exp_alerts: [] }
      - alertname: SynraceLinkFlapping
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, wan: wan1 }
            exp_annotations:
              summary: "wan1 on router keeps going down"
              description: "The agent's log has the reason for each fall."

  - interval: 1m
    input_series:
      - { series: 'synrace_link_degraded{instance="router",wan="wan1"}', values: 1x5 0x14 1x15 }
    alert_rule_test:
      - { alertname: SynraceLinkDegraded, eval_time: 5m, exp_alerts: [] }
      - { alertname: SynraceLinkDegraded, eval_time: 19m, exp_alerts: [] }
      - alertname: SynraceLinkDegraded
        eval_time: 33m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, wan: wan1 }
            exp_annotations:
              summary: "wan1 on router is past a limit on loss or delay"
              description: "`synrace status` says which."

  - interval: 1m
    input_series:
      - { series: 'synrace_link_demoted{instance="router",wan="wan1"}', values: 1x5 0x14 1x15 }
    alert_rule_test:
      - { alertname: SynraceLinkDemoted, eval_time: 5m, exp_alerts: [] }
      - { alertname: SynraceLinkDemoted, eval_time: 19m, exp_alerts: [] }
      - alertname: SynraceLinkDemoted
        eval_time: 33m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, wan: wan1 }
            exp_annotations:
              summary: "wan1 on router completes handshakes but carries little"
              description: "Look for a captive portal or a carrier's proxy."

  - interval: 1m
    input_series:
      - { series: 'synrace_link_protocol_failing{instance="router",wan="wan1",protocol="udp"}', values: 1 0 0 1x5 }
    alert_rule_test:
      - { alertname: SynraceProtocolFailing, eval_time: 2m, exp_alerts: [] }
      - alertname: SynraceProtocolFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, wan: wan1, protocol: udp }
            exp_annotations:
              summary: "wan1 on router is alive, but udp fails on it"
              description: "`synrace status` says how. Ask the provider, or look at the modem's firewall."

  - interval: 1m
    input_series:
      - { series: 'synrace_queueing_delay_seconds{instance="router",wan="wan1"}', values: 0x9 0.35x2 0x9 0.35x15 }
    alert_rule_test:
      - { alertname: SynraceStandingQueue, eval_time: 18m, exp_alerts: [] }
      - alertname: SynraceStandingQueue
        eval_time: 36m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, wan: wan1 }
            exp_annotations:
              summary: "Packets wait 350ms in the queue of wan1 on router"
              description: "Calls on it suffer. Shape the link with CAKE, as docs/calls.md shows."

  - interval: 1m
    input_series:
      - { series: 'synrace_quota_used_bytes{instance="router",wan="wan1"}', values: 790 850 1000 0 }
      - { series: 'synrace_quota_bytes{instance="router",wan="wan1"}', values: 1000x3 }
    alert_rule_test:
      - { alertname: SynraceQuotaNearlyUsed, eval_time: 0m, exp_alerts: [] }
      - { alertname: SynraceQuotaNearlyUsed, eval_time: 2m, exp_alerts: [] }
      - { alertname: SynraceQuotaNearlyUsed, eval_time: 3m, exp_alerts: [] }
      - alertname: SynraceQuotaNearlyUsed
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, wan: wan1 }
            exp_annotations:
              summary: "wan1 on router has used 85% of its quota"
              description: "`synrace status` shows when the count starts afresh."

  - interval: 1m
    input_series:
      - { series: 'synrace_quota_exhausted{instance="router",wan="wan1"}', values: 0 1 0 }
    alert_rule_test:
      - { alertname: SynraceQuotaExhausted, eval_time: 0m, exp_alerts: [] }
      - { alertname: SynraceQuotaExhausted, eval_time: 2m, exp_alerts: [] }
      - alertname: SynraceQuotaExhausted
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: critical, instance: router, wan: wan1 }
            exp_annotations:
              summary: "wan1 on router has used up its quota"
              description: "Its quota_action applies until the reset day, or until the quota is raised."

  - interval: 1m
    input_series:
      - { series: 'synrace_quota_file_ok{instance="router"}', values: 0 1x9 0x9 }
    alert_rule_test:
      - { alertname: SynraceQuotaFileProblem, eval_time: 0m, exp_alerts: [] }
      - { alertname: SynraceQuotaFileProblem, eval_time: 9m, exp_alerts: [] }
      - alertname: SynraceQuotaFileProblem
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router }
            exp_annotations:
              summary: "router cannot read or save its quotas' counts"
              description: "`synrace status` gives the cause and the cure."

  - interval: 1m
    input_series:
      - { series: 'synrace_flows{instance="router"}', values: 990 790x9 880x9 }
      - { series: 'synrace_max_flows{instance="router"}', values: 1000x20 }
    alert_rule_test:
      - { alertname: SynraceFlowTableNearlyFull, eval_time: 0m, exp_alerts: [] }
      - { alertname: SynraceFlowTableNearlyFull, eval_time: 9m, exp_alerts: [] }
      - alertname: SynraceFlowTableNearlyFull
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router }
            exp_annotations:
              summary: "The flow table of router is nearly full"
              description: "Raise max_flows, or look for the cause with `synrace flows`."

  - interval: 1m
    input_series:
      - { series: 'synrace_drops_total{instance="router",reason="table_full"}', values: 0 5x9 10+5x9 }
      - { series: 'synrace_drops_total{instance="router",reason="lost_race"}', values: 0+99x20 }
    alert_rule_test:
      - { alertname: SynraceFlowsRefused, eval_time: 2m, exp_alerts: [] }
      - { alertname: SynraceFlowsRefused, eval_time: 9m, exp_alerts: [] }
      - alertname: SynraceFlowsRefused
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, reason: table_full }
            exp_annotations:
              summary: "router is turning new flows away (table_full)"
              description: "The reference explains each reason."

  - interval: 1m
    input_series:
      - { series: 'synrace_events_lost_total{instance="router"}', values: 0 5x9 10+5x9 }
    alert_rule_test:
      - { alertname: SynraceEventsLost, eval_time: 2m, exp_alerts: [] }
      - { alertname: SynraceEventsLost, eval_time: 9m, exp_alerts: [] }
      - alertname: SynraceEventsLost
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router }
            exp_annotations:
              summary: "The agent on router cannot keep up with the datapath"
              description: "Head starts and handshake times suffer. Look for a flood of connections, or a starved CPU."

  - interval: 1m
    input_series:
      - { series: 'synrace_bond_up{instance="router",peer="K"}', values: 0 1x9 0x9 }
      - { series: 'synrace_subtunnel_up{instance="router",peer="K",wan="wan1"}', values: 0 1x9 0x9 }
      - { series: 'synrace_subtunnel_up{instance="router",peer="K",wan="wan2"}', values: 0x20 }
    alert_rule_test:
      - { alertname: SynraceBondDown, eval_time: 0m, exp_alerts: [] }
      - { alertname: SynraceBondDown, eval_time: 9m, exp_alerts: [] }
      - alertname: SynraceBondDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: critical, instance: router, peer: K }
            exp_annotations:
              summary: "router has lost its bond with K"
              description: "`synrace status` gives each subtunnel's reason."
      - { alertname: SynraceSubtunnelDown, eval_time: 2m, exp_alerts: [] }
      - { alertname: SynraceSubtunnelDown, eval_time: 18m, exp_alerts: [] }
      - alertname: SynraceSubtunnelDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, instance: router, peer: K, wan: wan2 }
            exp_annotations:
              summary: "The bond of router goes without wan2"
              description: "If the link itself is up, look for something on it that blocks UDP to the hub."
