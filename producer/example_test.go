package producer_test

import (
	"context"
	"log"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/producer"
	"github.com/tollbook/tollbook/schemas"
)

var registry producer.Registry // the control plane, in process or over HTTP

func Example() {
	p, err := producer.Open(producer.Options{
		Dir: "/var/lib/tollbook/spool", Node: "gw-1",
		Kafka: []kgo.Opt{kgo.SeedBrokers("localhost:9092")}, Registry: registry,
	})
	if err != nil {
		log.Fatal(err)
	}

	if decided := time.Now(); p.Admit() { // otherwise answer 503
		record := schemas.Record{Tenant: "contoso", API: "GET /v1/users", Verdict: schemas.Allow, Units: 1, Status: 200}
		if err := p.Append(&record, decided); err != nil {
			log.Print(err)
		}
	}

	// What is not verified within 5 s is delivered after the next start.
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	if err := p.Close(ctx); err != nil {
		log.Print(err)
	}
}
