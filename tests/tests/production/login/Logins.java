import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.ByteArrayInputStream;
import java.io.InputStreamReader;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.serialization.StringSerializer;

/** Sends a record with each line's properties, and prints `sent` or the causes of the failure. */
public class Logins {
    public static void main(String[] arguments) throws Exception {
        var lines = new BufferedReader(new InputStreamReader(System.in));
        var json = new ObjectMapper();
        for (String line; (line = lines.readLine()) != null; ) {
            System.out.println(send(json.readValue(line, Properties.class)));
        }
    }

    static String send(Properties properties) throws Exception {
        var text = new StringSerializer();
        try (var producer = new KafkaProducer<>(properties, text, text)) {
            producer.send(new ProducerRecord<>("t", "hello")).get();
        } catch (ExecutionException | KafkaException failure) {
            var causes = new StringBuilder();
            for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
                causes.append(cause).append("; ");
            }
            return causes.toString().replace('\n', ' ');
        }
        var chain = properties.getProperty("ssl.keystore.certificate.chain");
        if (chain == null) {
            return "sent";
        }
        var pem = new ByteArrayInputStream(chain.getBytes());
        var certificate = (X509Certificate) CertificateFactory.getInstance("X.509").generateCertificate(pem);
        return "sent as " + certificate.getSubjectX500Principal().getName();
    }
}
