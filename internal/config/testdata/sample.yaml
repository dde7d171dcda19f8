# Two policies, and most kinds of value.
listen: 127.0.0.1:5673
broker: [amqp://shardproxy:secret@rabbit-0/%2Fmirror, amqp://shardproxy:secret@rabbit-1:5672/%2Fmirror]
stream_port: 5553
management: http://rabbit-0:15672
join: [shardproxy-gossip]
memory: 64mb
policies:
  - exchange: ^sharding_
    vhost: /mirror
    priority: 1
    weights: [2, 1, 1]
  - queue: ^orders$
    key: [json:order.no, header:order-id]
    shards: 16
    backend: stream
    max_deliveries: 5
    max_age: 7D
    max_bytes: 20gb
    arguments:
      x-dead-letter-exchange: dead
      x-message-ttl: 60000
