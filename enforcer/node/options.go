package node

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/internal/address"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/producer"
)

// Options configures a node. URL, Token, Kafka and Dir are required.
type Options struct {
	// URL is the control plane's admin address, such as http://control:8081.
	URL string
	// Token is a token with the node role.
	Token string
	// TLS is for https URLs: the control plane's and the allocators'. If it is nil,
	// the system's authorities are trusted.
	TLS *tls.Config
	// Kafka is the brokers, as the flag --kafka takes them: host:port,host:port or
	// kafka://user:password@host:port?tls=true&sasl=scram-sha-512.
	Kafka string
	// Dir holds the spool and the last good snapshot. It must
	// outlive the process, and belong to this node alone.
	Dir string

	// Services are the services that the node serves, or all if it is empty. The
	// node gets no other service, and no rule that could only apply to another.
	Services []string
	// Name and Region go in every record. The default name is the host's. Each
	// region has its own count of every limit but the ceilings, and its place in a rollout.
	Name, Region string
	// WaitBudget is how long a request may wait for an allocator before it is admitted
	// on debt, 5 ms if nil. With 0, only ceilings ever wait.
	WaitBudget *time.Duration
	// SpoolBytes and WhenFull are MaxBytes and WhenFull of [producer.Options].
	SpoolBytes int64
	WhenFull   producer.FullPolicy
	// Logger is [slog.Default] if nil.
	Logger *slog.Logger

	// Host is for the tollbook command, whose engines have no address. Other
	// programs leave it nil.
	Host *nodewire.Host
}

// connect checks the options, and returns the host with its gaps filled in from them. It makes no connection
// yet.
func (o *Options) connect(via client.Transport) (host nodewire.Host, err error) {
	if o.Host != nil {
		host = *o.Host
	}
	token := strings.TrimSpace(o.Token) // a secret that comes from a file ends in a newline
	if o.Dir == "" || host.Control == nil && (o.URL == "" || token == "") || host.Kafka == nil && o.Kafka == "" {
		return host, errors.New("a node needs the options URL, Token, Kafka and Dir")
	}
	if o.WaitBudget != nil && (*o.WaitBudget < 0 || *o.WaitBudget > time.Second) {
		return host, fmt.Errorf("the wait budget must be from 0 to 1s, not %v", *o.WaitBudget)
	}
	if host.Control == nil {
		api, err := via.New(strings.TrimSpace(o.URL), token)
		if err != nil {
			return host, err
		}
		host.Control = remote{api}
	}
	host.Clock = cmp.Or(host.Clock, clock.System)
	if host.Waiting == nil {
		host.Waiting = func(error) {}
	}
	if host.Kafka == nil {
		host.Kafka, err = address.KafkaOptions(o.Kafka)
	}
	return host, err
}
