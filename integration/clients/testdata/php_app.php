<?php
// Orders on one queue, with php-amqplib: AMQPLAIN, no heartbeat, transactions.

declare(strict_types=1);

require 'PhpAmqpLib/autoload.php';

use PhpAmqpLib\Channel\AMQPChannel;
use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Exception\AMQPConnectionClosedException;
use PhpAmqpLib\Exception\AMQPIOException;
use PhpAmqpLib\Exception\AMQPRuntimeException;
use PhpAmqpLib\Exception\AMQPTimeoutException;
use PhpAmqpLib\Message\AMQPMessage;
use PhpAmqpLib\Wire\AMQPTable;

function publish(AMQPChannel $channel): void
{
    static $line = null;
    $channel->tx_select();
    while ($line ??= fgets(STDIN)) {
        $headers = new AMQPTable(['customer' => json_decode($line)->customer]);
        $channel->basic_publish(new AMQPMessage(trim($line), ['delivery_mode' => 2, 'application_headers' => $headers]), '', 'orders');
        $channel->tx_commit();
        echo $line;
        $line = null;
    }
}

function consume(AMQPChannel $channel): void
{
    $channel->basic_qos(0, 10, false);
    $channel->basic_consume('orders', callback: function (AMQPMessage $message): void {
        usleep(5000);
        echo $message->getBody() . "\n";
        $message->ack();
    });
    while ($channel->is_consuming()) {
        $channel->wait();
    }
}

$url = parse_url($argv[2]);
while (true) {
    try {
        $connection = new AMQPStreamConnection($url['host'], $url['port'], $url['user'], $url['pass'], urldecode(substr($url['path'], 1)));
        $channel = $connection->channel();
        $channel->queue_declare('orders', durable: true, auto_delete: false);
        $argv[1] === 'publish' ? publish($channel) : consume($channel);
        $channel->close();
        $connection->close();
        break;
    } catch (AMQPConnectionClosedException | AMQPIOException | AMQPRuntimeException | AMQPTimeoutException $error) {
        fwrite(STDERR, "reconnecting: {$error->getMessage()}\n");
        usleep(200000);
    }
}
