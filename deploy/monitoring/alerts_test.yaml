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
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_problem{vhost="/", queue="q0", code="requeue-loop", instance="a"}', values: 1x30}
      - {series: 'shardproxy_queue_problem{vhost="/", queue="q1", code="mostly-keyless", instance="a"}', values: 1x30}
      - {series: 'shardproxy_queue_problem{vhost="/", queue="q2", code="auto-ack", instance="a"}', values: 1x30}
      - {series: 'shardproxy_queue_problem{vhost="/", queue="q3", code="direct-consumers", instance="a"}', values: 1x30}
      - {series: 'shardproxy_queue_problem{vhost="/", queue="q4", code="orphan-shards", instance="a"}', values: 1x30}
      - {series: 'shardproxy_queue_problem{vhost="/", queue="q5", code="pause-ignored", instance="a"}', values: 1x30}
      - {series: 'shardproxy_queue_problem{vhost="/", queue="brief", code="requeue-loop", instance="a"}', values: 1 stale}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyRequeueLoop, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyRequeueLoop
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "q0"}
            exp_annotations:
              summary: A message of q0 keeps coming back
              description: shardproxy status names it, and shardproxy park moves it away.
      - {eval_time: 0m, alertname: ShardproxyMostlyKeyless, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyMostlyKeyless
        exp_alerts:
          - exp_labels: {severity: critical, vhost: "/", queue: "q1"}
            exp_annotations:
              summary: Most messages of q1 have no key, and keep no order
              description: Check the key with shardproxy advise, or set the order to none.
      - {eval_time: 0m, alertname: ShardproxyAutoAck, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyAutoAck
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "q2"}
            exp_annotations:
              summary: A consumer of q2 uses auto-ack, so order ends at delivery
              description: Have the app ack after its work, or set the order to none.
      - {eval_time: 0m, alertname: ShardproxyDirectConsumers, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyDirectConsumers
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "q3"}
            exp_annotations:
              summary: Consumers of q3 bypass the sidecars, so keys keep no order
              description: shardproxy doctor names them. Point them at a sidecar.
      - {eval_time: 0m, alertname: ShardproxyOrphanShards, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyOrphanShards
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "q4"}
            exp_annotations:
              summary: No layout owns some shards of q4
              description: shardproxy doctor names them, and counts their messages.
      - {eval_time: 0m, alertname: ShardproxyPauseIgnored, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyPauseIgnored
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "q5"}
            exp_annotations:
              summary: Older sidecars ignore the pause of q5
              description: Upgrade or stop the sidecars of the first release.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_consumers{vhost="/", queue="orders", instance="a"}', values: 0x30}
      - {series: 'shardproxy_queue_inlet_lag_messages{vhost="/", queue="orders", instance="a"}', values: 20000x30}
      - {series: 'shardproxy_queue_paused{vhost="/", queue="orders", instance="a"}', values: 0x30}
      - {series: 'shardproxy_queue_inlet_lag_messages{vhost="/", queue="mail", instance="a"}', values: 5x30}
    alert_rule_test:
      - {eval_time: 0m, alertname: ShardproxyInletLagging, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyInletLagging
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: The inlet of orders is behind
              description: shardproxy status says whether forwarding has stalled.
      - {eval_time: 0m, alertname: ShardproxyNoConsumers, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardproxyNoConsumers
        exp_alerts:
          - exp_labels: {severity: warning, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: orders has messages and no consumers
              description: Start an app that consumes it through a sidecar.
  # A paused queue looks like every kind of backlog, and raises only the reminder.
  - interval: 1m
    input_series:
      - {series: 'shardproxy_queue_paused{vhost="/", queue="orders", instance="a"}', values: 1x70}
      - {series: 'shardproxy_queue_consumers{vhost="/", queue="orders", instance="a"}', values: 2x30 0x39}
      - {series: 'shardproxy_queue_change_blockers{vhost="/", queue="orders", instance="a"}', values: 1x70}
      - {series: 'shardproxy_queue_inlet_lag_messages{vhost="/", queue="orders", instance="a"}', values: 20000x70}
      - {series: 'shardproxy_shard_paused{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 1x70}
      - {series: 'shardproxy_shard_backlog{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 20000x70}
      - {series: 'shardproxy_shard_lag_messages{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 20000x70}
      - {series: 'shardproxy_shard_lag_seconds{vhost="/", queue="orders", generation="g1", shard="3", instance="a"}', values: 900x70}
    alert_rule_test:
      - {eval_time: 30m, alertname: ShardproxyShardUnread, exp_alerts: []}
      - {eval_time: 30m, alertname: ShardproxyShardLagging, exp_alerts: []}
      - {eval_time: 30m, alertname: ShardproxyInletLagging, exp_alerts: []}
      - {eval_time: 30m, alertname: ShardproxyLayoutChangeStuck, exp_alerts: []}
      - {eval_time: 70m, alertname: ShardproxyNoConsumers, exp_alerts: []}
      - {eval_time: 30m, alertname: ShardproxyLongPause, exp_alerts: []}
      - eval_time: 70m
        alertname: ShardproxyLongPause
        exp_alerts:
          - exp_labels: {severity: info, vhost: "/", queue: "orders"}
            exp_annotations:
              summary: Deliveries of orders have been paused for an hour
              description: shardproxy resume ends the pause.
