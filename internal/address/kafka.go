package address

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// KafkaOptions turns one flag's value into options for a franz-go client:
//
//	host1:9092,host2:9092
//	kafka://user:password@h1:9093,h2:9093?tls=true&ca=FILE&sasl=scram-sha-512
//
// The options are tls, ca, cert, key, tls_server_name and sasl (plain,
// scram-sha-256 or scram-sha-512). Any of the TLS options turns TLS on.
func KafkaOptions(url string) ([]kgo.Opt, error) {
	opts, err := kafkaOptions(url)
	if err != nil {
		return nil, fmt.Errorf("the Kafka address: %w", err)
	}
	// Several callers append to the result, and must not share its spare capacity.
	return slices.Clip(opts), nil
}

func kafkaOptions(url string) ([]kgo.Opt, error) {
	a, err := Parse(url)
	if err != nil {
		return nil, err
	}
	if cmp.Or(a.Scheme, "kafka") != "kafka" || a.Path != "" {
		return nil, errors.New("write host:port,host:port or kafka://user:password@host:port?tls=true&sasl=MECHANISM, with no path")
	}
	opts := []kgo.Opt{kgo.SeedBrokers(a.HostPorts("9092")...), kgo.ClientID("tollbook")}
	config, err := kafkaTLS(a)
	if err != nil {
		return nil, err
	}
	if config != nil {
		opts = append(opts, kgo.DialTLSConfig(config))
	}
	if name := a.Take("sasl"); name+a.User+a.Password != "" {
		mechanism, err := kafkaSASL(name, a.User, a.Password)
		if err != nil {
			return nil, err
		}
		opts = append(opts, kgo.SASL(mechanism))
	}
	if unknown := slices.Sorted(maps.Keys(a.Options)); len(unknown) > 0 {
		return nil, fmt.Errorf("unknown option %q; the options are tls, ca, cert, key, tls_server_name and sasl", unknown[0])
	}
	return opts, nil
}

// kafkaTLS returns nil for plain text.
func kafkaTLS(a Address) (*tls.Config, error) {
	ca, cert, key, serverName := a.Take("ca"), a.Take("cert"), a.Take("key"), a.Take("tls_server_name")
	implied := ca+cert+key+serverName != ""
	switch on, err := a.TakeSwitch("tls", implied); {
	case err != nil:
		return nil, err
	case !on && implied:
		return nil, errors.New("ca, cert, key and tls_server_name need TLS: remove tls=false")
	case !on:
		return nil, nil
	}
	config := &tls.Config{ServerName: serverName}
	return config, LoadTLSFiles(config, ca, cert, key)
}

func kafkaSASL(name, user, password string) (sasl.Mechanism, error) {
	if user == "" || password == "" {
		return nil, errors.New("SASL needs user:password@ before the hosts")
	}
	switch strings.ToLower(name) {
	case "plain":
		return plain.Auth{User: user, Pass: password}.AsMechanism(), nil
	case "scram-sha-256":
		return scram.Auth{User: user, Pass: password}.AsSha256Mechanism(), nil
	case "scram-sha-512":
		return scram.Auth{User: user, Pass: password}.AsSha512Mechanism(), nil
	}
	return nil, errors.New("a user needs sasl=plain, sasl=scram-sha-256 or sasl=scram-sha-512")
}
