package cli

import (
	"cmp"
	"io"
	"os"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs"
)

// progress draws a bar for each phase of long work, if standard error is a
// terminal. Bytes written to it count toward the reading phase.
type progress struct {
	mu    sync.Mutex
	out   io.Writer // nil when nothing is drawn
	phase logs.Phase
	bar   *progressbar.ProgressBar
}

func newProgress(stderr io.Writer) *progress {
	if file, ok := stderr.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		return &progress{out: file}
	}
	return &progress{}
}

// show moves the bar. A total of 0 means unknown. Errors in drawing are ignored, since the work does not depend on it.
func (p *progress) show(phase logs.Phase, done, total uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.out == nil {
		return
	}
	if phase != p.phase || p.bar.IsFinished() && done < total {
		p.erase()
		p.phase, p.bar = phase, progressbar.NewOptions64(cmp.Or(int64(total), -1),
			progressbar.OptionSetWriter(p.out), progressbar.OptionSetDescription(string(phase)), progressbar.OptionSetWidth(30),
			progressbar.OptionShowBytes(phase == logs.Reading), progressbar.OptionThrottle(100*time.Millisecond),
			progressbar.OptionSetRenderBlankState(true), progressbar.OptionClearOnFinish())
	}
	_ = p.bar.Set64(int64(done))
}

func (p *progress) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.out != nil && p.phase == logs.Reading {
		_ = p.bar.Add(len(b))
	}
	return len(b), nil
}

// clear erases the bar, and stops any more from being drawn.
func (p *progress) clear() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.erase()
	p.out = nil
}

func (p *progress) erase() {
	if p.bar != nil {
		_ = p.bar.Finish()
	}
}
