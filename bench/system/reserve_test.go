package system

import (
	"bufio"
	"crypto/sha1" //nolint:gosec // Redis names a script by it
	"errors"
	"fmt"
	"net"
	"testing"
)

const (
	reserveScript = `if tonumber(redis.call('GET', KEYS[1])) < tonumber(ARGV[1]) then return -1 end return redis.call('DECRBY', KEYS[1], ARGV[1])`
	settleScript  = `return redis.call('INCRBY', KEYS[1], ARGV[1] - ARGV[2])`
)

// BenchmarkRedisReserve is the least that a balance in Redis takes: one script that reserves, and after it one that settles.
// The amounts are worked out beforehand, and nothing frees the reservation of a caller that dies.
func BenchmarkRedisReserve(b *testing.B) {
	address := startRedis(b)
	connect := func(b *testing.B) func(command []byte, replyStarts byte) error {
		conn, err := net.Dial("tcp", address)
		check(b, err)
		b.Cleanup(func() { _ = conn.Close() })
		replies := bufio.NewReader(conn)
		return func(command []byte, replyStarts byte) error {
			if _, err := conn.Write(command); err != nil {
				return err
			}
			if reply, err := replies.ReadSlice('\n'); err != nil || reply[0] != replyStarts || reply[1] == '-' {
				return errors.Join(fmt.Errorf("the reply is %q", reply), err)
			}
			return nil
		}
	}
	setUp, steps := connect(b), make([][2][]byte, *keyCount)
	name := func(script string) string { return fmt.Sprintf("%x", sha1.Sum([]byte(script))) } //nolint:gosec // as above
	for place, key := range shuffledKeys() {
		check(b, setUp(redisCommand("SET", key, "100000000000000"), '+'))
		steps[place] = [2][]byte{
			redisCommand("EVALSHA", name(reserveScript), "1", key, "2100000"), redisCommand("EVALSHA", name(settleScript), "1", key, "2100000", "996000"),
		}
	}
	check(b, setUp(redisCommand("EVAL", reserveScript, "1", key(0), "0"), ':')) // which loads it
	check(b, setUp(redisCommand("EVAL", settleScript, "1", key(0), "0", "0"), ':'))
	withCallers(b, func(b *testing.B) caller {
		send := connect(b)
		return func(place int) error { return errors.Join(send(steps[place][0], ':'), send(steps[place][1], ':')) }
	})
}

func redisCommand(words ...string) []byte {
	command := fmt.Appendf(nil, "*%d\r\n", len(words))
	for _, word := range words {
		command = fmt.Appendf(command, "$%d\r\n%s\r\n", len(word), word)
	}
	return command
}
