<!-- Kafka Streams, which only tests/ecosystem runs. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>larch</groupId>
    <artifactId>peers</artifactId>
    <version>1</version>
  </parent>
  <artifactId>streams</artifactId>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-streams</artifactId>
      <version>${kafka.version}</version>
    </dependency>
  </dependencies>
</project>
