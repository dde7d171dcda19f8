# Orders through a sharding exchange, with Bunny's automatic recovery.
require "bunny"
require "json"

$stdout.sync = true
role, url = ARGV
session = Bunny.new(url, network_recovery_interval: 0.5, log_file: $stderr).start
channel = session.create_channel
exchange = channel.exchange("orders", type: "x-modulus-hash", durable: true)
queue = channel.queue("orders", durable: true)

case role
when "count"
  puts queue.message_count
when "publish"
  # wait_for_confirms also returns when a recovery forgets what was unconfirmed.
  confirmed = Queue.new
  channel.confirm_select(->(_tag, _multiple, nack) { confirmed << !nack })
  $stdin.each_line(chomp: true) do |line|
    confirmed.clear
    exchange.publish(line, routing_key: "new", headers: { customer: JSON.parse(line)["customer"] })
    raise Bunny::Exception, "not confirmed" unless Timeout.timeout(3) { confirmed.pop }
    puts line
  rescue Bunny::Exception, Timeout::Error, IOError, SystemCallError => error
    warn "trying again: #{error.inspect}"
    sleep 0.5
    retry
  end
else
  channel.prefetch(10)
  queue.subscribe(manual_ack: true) do |delivery, _properties, body|
    sleep 0.005
    $stdout.write("#{body}\n")
    channel.ack(delivery.delivery_tag)
  end
  sleep
end
session.close
