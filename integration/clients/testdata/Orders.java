import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.DefaultConsumer;
import com.rabbitmq.client.Envelope;
import com.rabbitmq.client.ShutdownSignalException;
import java.io.IOException;
import java.util.Map;
import java.util.Scanner;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.locks.LockSupport;

/** Orders on one queue, with the client's automatic recovery. */
public class Orders {
    public static void main(String[] args) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(args[1]);
        factory.setNetworkRecoveryInterval(500);
        Connection connection = factory.newConnection();
        Channel channel = connection.createChannel();
        channel.queueDeclare("orders", true, false, false, null);
        if (args[0].equals("publish")) {
            publish(channel);
            connection.close();
        } else {
            consume(channel);
        }
    }

    static void publish(Channel channel) throws Exception {
        channel.confirmSelect();
        for (Scanner input = new Scanner(System.in); input.hasNextLine(); ) {
            String line = input.nextLine();
            while (!send(channel, line)) {
                Thread.sleep(200);
            }
            System.out.println(line);
        }
    }

    static boolean send(Channel channel, String line) throws InterruptedException {
        Long customer = Long.valueOf(line.replaceAll(".*\"customer\":(\\d+).*", "$1"));
        AMQP.BasicProperties properties =
            new AMQP.BasicProperties.Builder().deliveryMode(2).headers(Map.of("customer", customer)).build();
        try {
            // A channel in recovery is open before it is back in confirm mode.
            if (channel.getNextPublishSeqNo() == 0) {
                return false;
            }
            channel.basicPublish("", "orders", properties, line.getBytes());
            return channel.waitForConfirms(5000);
        } catch (IOException | ShutdownSignalException | TimeoutException | IllegalStateException error) {
            System.err.println("trying again: " + error);
            return false;
        }
    }

    /** Consumes as Spring AMQP does: a passive declare, a window of 250, multiple acks. */
    static void consume(Channel channel) throws IOException {
        channel.queueDeclarePassive("orders");
        channel.basicQos(250);
        channel.basicConsume("orders", false, new DefaultConsumer(channel) {
            @Override
            public void handleDelivery(String tag, Envelope envelope, AMQP.BasicProperties properties, byte[] body) {
                LockSupport.parkNanos(5_000_000);
                System.out.println(new String(body));
                try {
                    channel.basicAck(envelope.getDeliveryTag(), true);
                } catch (IOException | ShutdownSignalException error) {
                    System.err.println("it will come again: " + error);
                }
            }
        });
    }
}
