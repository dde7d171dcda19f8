import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.DefaultConsumer;
import com.rabbitmq.client.Envelope;
import java.util.concurrent.CountDownLatch;

/** A program written for the sharding plugin. It prints each routing key that it gets back. */
public class Sharding {
    static final String NAME = "sharding_exchange";
    static final int MESSAGES = 3000;

    public static void main(String[] args) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(args[0]);
        try (Connection connection = factory.newConnection()) {
            Channel channel = connection.createChannel();
            channel.exchangeDeclare(NAME, "x-modulus-hash");
            for (int key = 0; key < MESSAGES; key++) {
                channel.basicPublish(NAME, Integer.toString(key), null, "hello".getBytes());
            }
            boolean durable = Boolean.parseBoolean(args[1]);
            channel.queueDeclare(NAME, durable, false, false, null);
            CountDownLatch missing = new CountDownLatch(MESSAGES);
            channel.basicConsume(NAME, true, new DefaultConsumer(channel) {
                @Override
                public void handleDelivery(String tag, Envelope envelope, AMQP.BasicProperties properties, byte[] body) {
                    System.out.println(envelope.getRoutingKey());
                    missing.countDown();
                }
            });
            missing.await();
        }
    }
}
