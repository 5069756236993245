package embedded

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sourcegraph/conc"
)

// localRelease is a package in a folder, which npm packs with no registry.
func localRelease(t *testing.T) release {
	t.Helper()
	if _, err := exec.LookPath("npm"); err != nil && os.Getenv("CI") == "" {
		t.Skip("npm is not installed")
	}
	source := t.TempDir()
	write(t, source, "package.json", `{"name": "engine", "version": "1.0.0"}`)
	write(t, source, "libchdb.so", "the engine")
	r := release{npmSpec: source}
	tarball, err := r.download(t.Context(), t.TempDir())
	must(t, err)
	content, err := os.ReadFile(tarball)
	must(t, err)
	r.sha256 = fmt.Sprintf("%x", sha256.Sum256(content))
	return r
}

func TestConcurrentFetchesDownloadOnce(t *testing.T) {
	r, cache := localRelease(t), t.TempDir()
	var progress lastLines
	var fetches conc.WaitGroup
	for range 4 {
		fetches.Go(func() {
			path, err := r.cached(t.Context(), cache, &progress)
			if content, _ := os.ReadFile(path); err != nil || string(content) != "the engine" {
				t.Errorf("got %q, %v", content, err)
			}
		})
	}
	fetches.Wait()
	if strings.Count(progress.String(), "Fetching") != 1 {
		t.Errorf("progress:\n%s", progress.String())
	}
}

func TestATarballWithAnotherHashIsNotKept(t *testing.T) {
	r, cache := localRelease(t), t.TempDir()
	r.sha256 = strings.Repeat("0", 64)
	_, err := r.cached(t.Context(), cache, io.Discard)
	wantError(t, err, "SHA-256")
	if left, _ := filepath.Glob(filepath.Join(cache, "*")); len(left) != 1 || filepath.Ext(left[0]) != ".lock" {
		t.Errorf("the cache holds %v", left)
	}
}

func TestFetchingWithoutNpmSaysSo(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	_, err := releases["linux/amd64"].cached(t.Context(), t.TempDir(), io.Discard)
	wantError(t, err, "npm is not installed")
}
