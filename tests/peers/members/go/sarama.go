package main

import (
	"context"
	"log"
	"os"

	"github.com/IBM/sarama"
)

func runSarama(ctx context.Context, m member) error {
	sarama.Logger = log.New(os.Stderr, "", log.Lmicroseconds)
	config := sarama.NewConfig()
	config.ClientID = m.name
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Interval = commitEvery
	config.Consumer.Group.Heartbeat.Interval = heartbeatEvery
	group, err := sarama.NewConsumerGroup(m.brokers, m.group, config)
	if err != nil {
		return err
	}
	// Each call lasts for one generation.
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{m.topic}, printer{}); err != nil {
			log.Print(err)
		}
	}
	return group.Close()
}

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for record := range claim.Messages() {
		printRecord(record.Partition, record.Offset, record.Value)
		session.MarkMessage(record, "")
	}
	return nil
}
