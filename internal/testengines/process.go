package testengines

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// startTimeout allows for a busy machine, and for pulling an image.
const startTimeout = 5 * time.Minute

// tether runs its arguments, and sends the signal $0 to their process group when
// its standard input closes, which happens however the test process ends.
const tether = `exec 3<&0; (read -r _ <&3; kill -s "$0" 0) & exec "$@" </dev/null 3<&-`

// process is a server that cannot outlive the tests.
type process struct {
	stdin  io.Closer
	log    string
	exited chan struct{}
}

// command says how to run a server, and how to tell that it is ready.
type command struct {
	args   []string
	dir    string              // its working directory, which gets its log
	signal string              // ends it at once
	user   *syscall.Credential // nil for this process's
	ready  func(context.Context) error
}

func (c command) start() (*process, error) {
	p := &process{log: filepath.Join(c.dir, "output.log"), exited: make(chan struct{})}
	log, err := os.Create(p.log)
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.Close() }()
	cmd := exec.Command("sh", append([]string{"-c", tether, c.signal}, c.args...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = c.dir, log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Credential: c.user}
	if p.stdin, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait() // the log says more than the status
		close(p.exited)
	}()
	if err := p.await(c.ready); err != nil {
		p.kill()
		output, _ := os.ReadFile(p.log)
		return nil, fmt.Errorf("start %s: %w\n%s", c.args[0], err, output[max(0, len(output)-4000):])
	}
	return p, nil
}

func (p *process) await(ready func(context.Context) error) error {
	for deadline := time.Now().Add(startTimeout); ; {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		err := ready(ctx)
		cancel()
		if err == nil || time.Now().After(deadline) {
			return err
		}
		select {
		case <-p.exited:
			return errors.New("it exited")
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func (p *process) kill() {
	_ = p.stdin.Close()
	<-p.exited
}
