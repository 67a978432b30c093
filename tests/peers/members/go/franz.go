package main

import (
	"context"
	"log"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func runFranz(ctx context.Context, m member) error {
	options := []kgo.Opt{
		kgo.SeedBrokers(m.brokers...),
		kgo.ClientID(m.name),
		kgo.ConsumerGroup(m.group),
		kgo.ConsumeTopics(m.topic),
		kgo.HeartbeatInterval(heartbeatEvery),
		kgo.AutoCommitInterval(commitEvery),
		// A partition that is gained waits for the fetch under way.
		kgo.FetchMaxWait(500 * time.Millisecond),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	}
	if m.protocol == "consumer" {
		options = append(options, kgo.ServerSideBalancer())
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return err
	}
	defer client.Close()
	for {
		fetches := client.PollFetches(ctx)
		fetches.EachRecord(func(r *kgo.Record) { printRecord(r.Partition, r.Offset, r.Value) })
		if ctx.Err() != nil {
			return client.CommitUncommittedOffsets(context.Background())
		}
		fetches.EachError(func(_ string, _ int32, err error) { log.Print(err) })
	}
}
