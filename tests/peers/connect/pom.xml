<!-- Kafka Connect and MirrorMaker 2, which only tests/ecosystem runs. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>larch</groupId>
    <artifactId>peers</artifactId>
    <version>1</version>
  </parent>
  <artifactId>connect</artifactId>
  <packaging>pom</packaging>

  <properties>
    <kafka.version>4.3.1</kafka.version>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>connect-file</artifactId>
      <version>${kafka.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>connect-mirror</artifactId>
      <version>${kafka.version}</version>
    </dependency>
  </dependencies>
</project>
