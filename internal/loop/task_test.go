package loop

import (
	"io"
	"log/slog"
	"strings"
	"testing"
)

func TestATaskLogsOnlyWhenItStartsOrStopsFailing(t *testing.T) {
	var logged strings.Builder
	task := NewTask(slog.New(slog.NewTextHandler(&logged, nil)), "sending")
	for _, err := range []error{nil, io.EOF, io.ErrClosedPipe} {
		task.Report(err)
	}
	if !task.Failing() || task.Err().Error() != "sending: "+io.ErrClosedPipe.Error() {
		t.Errorf("after two failures, the task's error is %v", task.Err())
	}
	task.Report(nil)
	task.Report(nil)
	if task.Failing() || task.Err() != nil {
		t.Errorf("after a success, the task's error is %v", task.Err())
	}
	lines := strings.Split(strings.TrimSpace(logged.String()), "\n")
	if len(lines) != 2 || !strings.HasSuffix(lines[0], `level=WARN msg="sending failed, and will be tried again" error=EOF`) ||
		!strings.HasSuffix(lines[1], `level=INFO msg="sending works again"`) {
		t.Errorf("the log is %q", lines)
	}
}
