# Each test holds one case that must fire, beside near misses that must not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_consumers{vhost="/", queue="orders", instance="a"}', values: 2x30}
      - {series: 'shardproxy_shard_backlog{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 5x30}
      - {series: 'shardproxy_shard_reader_active{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 0x30}
      - {series: 'shardproxy_shard_gated{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 0x30}
      - {series: 'shardproxy_shard_backlog{vhost="/", queue="orders", generation="g1", shard="4", instance="a"}', values: 5x30}
      - {series: 'shardproxy_shard_reader_active{vhost="/", queue="orders", generation="g1", shard="4", instance="a"}', values: 0x30}
      - {series: 'shardproxy_shard_gated{vhost="/", queue="orders", generation="g1", shard="4", instance="a"}', values: 0x30}
      - {series: 'shardproxy_shard_backlog{vhost="/", queue="orders", generation="g1", shard="4", instance="b"}', values: 5x30}
      - {series: 'shardproxy_shard_reader_active{vhost="/", queue="orders", generation="g1", shard="4", instance="b"}', values: 1x30}
      - {series: 'shardproxy_shard_gated{vhost="/", queue="orders", generation="g1", shard="4", instance="b"}', values: 0x30}
      - {series: 'shardproxy_shard_backlog{vhost="/", queue="orders", generation="g1", shard="5", instance="a"}', values: 5x30}
      - {series: 'shardproxy_shard_reader_active{vhost="/", queue="orders", generation="g1", shard="5", instance="a"}', values: 0x30}
      - {series: 'shardproxy_shard_gated{vhost="/", queue="orders", generation="g1", shard="5", instance="a"}', values: 1x30}
      - {series: 'shardproxy_shard_backlog{vhost="/", queue="orders", generation="g1", shard="6", instance="a"}', values: 0x30}
      - {series: 'shardproxy_shard_reader_active{vhost="/", queue="orders", generation="g1", shard="6", instance="a"}', values: 0x30}
      - {series: 'shardproxy_shard_gated{vhost="/", queue="orders", generation="g1", shard="6", instance="a"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyShardUnread, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyShardUnread
        exp_alerts:
          - exp_labels: {severity: critical, vhost: "/", queue: "orders", generation: "g1", shard: "3"}
            exp_annotations:
              summary: Nobody reads shard 3 of orders
              description: The queue has consumers and the shard has a backlog. Run shardproxy status and read the logs.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_consumers{vhost="/", queue="orders", instance="a"}', values: 0x30}
      - {series: 'shardproxy_shard_backlog{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 5x30}
      - {series: 'shardproxy_queue_consumers{vhost="/", queue="mail", instance="a"}', values: 0x30}
      - {series: 'shardproxy_queue_consumers{vhost="/", queue="mail", instance="b"}', values: 1x30}
      - {series: 'shardproxy_shard_backlog{vhost="/", queue="mail", instance="a"}', values: 5x30}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyNoConsumers, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyNoConsumers
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: orders has messages and no consumers
              description: Start an app that consumes it through a sidecar.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_shard_blocked_seconds{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 0+60x30}
      - {series: 'shardproxy_shard_blocked_seconds{vhost="/", queue="orders", generation="g1", shard="4", instance="a"}', values: 20x30}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyShardBlocked, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyShardBlocked
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders", generation: "g1", shard: "3"}
            exp_annotations:
              summary: An app holds up shard 3 of orders
              description: A message has been unacked for over five minutes. Make the app settle it, or restart the app.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_shard_lag_messages{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 20000x30}
      - {series: 'shardproxy_shard_lag_messages{vhost="/", queue="orders", generation="g1", shard="4", instance="a"}', values: 6000x30}
      - {series: 'shardproxy_shard_lag_messages{vhost="/", queue="orders", generation="g1", shard="4", instance="b"}', values: 6000x30}
      - {series: 'shardproxy_shard_lag_seconds{vhost="/", queue="orders", generation="g1", shard="4", instance="a"}', values: 10x30}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyShardLagging, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyShardLagging
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders", generation: "g1", shard: "3"}
            exp_annotations:
              summary: Shard 3 of orders is behind
              description: shardproxy status says which remedy fits.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_shard_published_total{vhost="/", queue="orders", generation="g1", shard="0", instance="a"}', values: 0+60x30}
      - {series: 'shardproxy_shard_published_total{vhost="/", queue="orders", generation="g1", shard="1", instance="a"}', values: 0+60x30}
      - {series: 'shardproxy_shard_published_total{vhost="/", queue="orders", generation="g1", shard="2", instance="a"}', values: 0+60x30}
      - {series: 'shardproxy_shard_published_total{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 0+6000x30}
      - {series: 'shardproxy_shard_published_total{vhost="/", queue="mail", generation="g1", shard="0", instance="a"}', values: 0+6000x30}
      - {series: 'shardproxy_shard_published_total{vhost="/", queue="mail", generation="g1", shard="1", instance="a"}', values: 0+6000x30}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyQueueSkewed, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyQueueSkewed
        exp_alerts:
          - exp_labels: {severity: info, vhost: "/", queue: "orders", generation: "g1"}
            exp_annotations:
              summary: One shard of orders gets over three times the mean
              description: shardproxy status shows the hot keys.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_change_blockers{vhost="/", queue="orders", instance="a"}', values: 1x30}
      - {series: 'shardproxy_queue_change_blockers{vhost="/", queue="mail", instance="a"}', values: 0x20 1x10}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyLayoutChangeStuck, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyLayoutChangeStuck
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: A layout change of orders is waiting
              description: shardproxy status names what blocks it.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_handovers_total{vhost="/", queue="orders", instance="a"}', values: 0+1x30}
      - {series: 'shardproxy_queue_handovers_total{vhost="/", queue="mail", instance="a"}', values: 0x27 64x3}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyHandoverChurn, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyHandoverChurn
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: The shards of orders keep moving
              description: Look for members that restart, or consumers that come and go.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_parked_total{vhost="/", queue="orders", instance="a"}', values: 0x25 1x5}
      - {series: 'shardproxy_queue_parked_total{vhost="/", queue="mail", instance="a"}', values: 7x31}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyMessagesParked, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyMessagesParked
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: Messages of orders were parked
              description: See them with shardproxy dlq list.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_late_total{vhost="/", queue="orders", instance="a"}', values: 0x25 1x5}
      - {series: 'shardproxy_queue_late_total{vhost="/", queue="mail", instance="a"}', values: 7x31}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyLateMessages, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyLateMessages
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: Messages of orders may be out of order
              description: They reached an old shard after it was drained. Find the publisher that still writes to it.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_overtaken_total{vhost="/", queue="orders", instance="a"}', values: 0x25 1x5}
      - {series: 'shardproxy_queue_overtaken_total{vhost="/", queue="mail", instance="a"}', values: 7x31}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyRetentionOvertook, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyRetentionOvertook
        exp_alerts:
          - exp_labels: {severity: critical, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: Retention removed unread messages of orders
              description: Keep the stream for longer, or add consumers.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_ready{instance="a"}', values: 0x30}
      - {series: 'shardproxy_ready{instance="b"}', values: 1x28 0x2}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyNotReady, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyNotReady
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a"}
            exp_annotations:
              summary: Sidecar a is not ready
              description: Its /readyz says why.
