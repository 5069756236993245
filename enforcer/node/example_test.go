package node_test

import (
	"context"
	"log"
	"net/http"
	"os"

	"github.com/tollbook/tollbook/enforcer/node"
)

func Example() {
	n, err := node.Open(context.Background(), node.Options{
		URL: "http://control:8081", Token: os.Getenv("TOLLBOOK_NODE_TOKEN"), Kafka: "kafka:9092", Dir: "/var/lib/my-service/tollbook",
	})
	if err != nil {
		log.Fatal(err)
	}
	log.Print(http.ListenAndServe(":8080", n.Wrap(http.DefaultServeMux)))
	log.Print(n.Close(context.Background()))
}
