package loop

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"
)

func TestAPanicInALoopEndsTheProcess(t *testing.T) {
	const childVariable = "TOLLBOOK_LOOP_TEST_CHILD"
	if os.Getenv(childVariable) != "" {
		Start(func(ctx context.Context) { <-ctx.Done() }, func(context.Context) { panic("a loop's bug") })
		time.Sleep(time.Minute) // the panic ends this
		return
	}
	cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childVariable+"=1")
	if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), "a loop's bug") {
		t.Fatalf("the process ended with %v: %s", err, out)
	}
}
