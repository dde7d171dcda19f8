# Values for prometheus-adapter's Helm chart. Several sidecars may report the
# same backlog, so a queue's lag is the sum of each shard's largest.
rules:
  external:
    - seriesQuery: shardproxy_shard_lag_messages{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      name:
        as: shardproxy_queue_lag_messages
      metricsQuery: sum by (queue) (max by (vhost, queue, group, generation, shard) (<<.Series>>{<<.LabelMatchers>>}))
