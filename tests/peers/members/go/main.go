// A group member on franz-go or sarama; see tests/tests/groups/member.rs.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"
)

const (
	heartbeatEvery = 300 * time.Millisecond
	commitEvery    = 100 * time.Millisecond
)

type member struct {
	protocol, group, topic, name string
	brokers                      []string
}

func main() {
	clients := map[string]func(context.Context, member) error{
		"franz-go": runFranz,
		"sarama":   runSarama,
	}
	args := os.Args[1:]
	if len(args) != 6 || clients[args[0]] == nil {
		log.Fatal("usage: member franz-go|sarama PROTOCOL BROKERS GROUP TOPIC NAME")
	}
	m := member{
		protocol: args[1],
		brokers:  strings.Split(args[2], ","),
		group:    args[3],
		topic:    args[4],
		name:     args[5],
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := clients[args[0]](ctx, m); err != nil {
		log.Fatal(err)
	}
}

func printRecord(partition int32, offset int64, value []byte) {
	fmt.Printf("%d %d %s\n", partition, offset, value)
}
