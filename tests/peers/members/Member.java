import java.time.Duration;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;
import sun.misc.Signal;

/** A group member on Apache Kafka's own client; see tests/tests/groups/member.rs. */
public class Member {
    public static void main(String[] args) {
        var config = new Properties();
        config.put("group.protocol", args[0]);
        config.put("bootstrap.servers", args[1]);
        config.put("group.id", args[2]);
        config.put("client.id", args[4]);
        config.put("auto.offset.reset", "earliest");
        config.put("auto.commit.interval.ms", "200");
        if (args[0].equals("classic")) {
            config.put("heartbeat.interval.ms", "300");
        }

        // A shutdown hook could not make the exit code 0.
        var stop = new AtomicBoolean();
        Signal.handle(new Signal("TERM"), signal -> stop.set(true));

        var text = new StringDeserializer();
        try (var consumer = new KafkaConsumer<>(config, text, text)) {
            consumer.subscribe(List.of(args[3]));
            while (!stop.get()) {
                for (var record : consumer.poll(Duration.ofMillis(200))) {
                    System.out.println(
                            record.partition() + " " + record.offset() + " " + record.value());
                }
            }
        }
    }
}
