package embedded

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/gofrs/flock"
	"github.com/klauspost/compress/gzip"

	"github.com/tollbook/tollbook/internal/loop"
)

// libraryVariable names a copy of libchdb to use instead of the fetched one.
const libraryVariable = "TOLLBOOK_LIBCHDB"

// release is a build of ClickHouse's engine, as its makers publish it on npm.
type release struct {
	npmSpec string
	sha256  string // of the tarball
	bytes   uint64 // of the tarball
}

// releases lists the platforms on which the engine has been tested.
var releases = map[string]release{
	"linux/amd64": {
		npmSpec: "@chdb/lib-linux-x64-gnu@26.7.3-stable.1",
		sha256:  "c0d32b129e988f2b9a9a31c9141aecf5e1e2453f9a079efc4d36ab8e3f92b2ad",
		bytes:   177_817_999,
	},
}

// Library returns the path of ClickHouse's engine: the file that TOLLBOOK_LIBCHDB
// names, or the one in the user's cache, which it fetches the first time. It
// writes to progress, which may be nil, only while it fetches.
func Library(ctx context.Context, progress io.Writer) (string, error) {
	path, r, cache, err := locateLibrary()
	if path != "" || err != nil {
		return path, err
	}
	if progress == nil {
		progress = io.Discard
	}
	if path, err = r.cached(ctx, cache, progress); err != nil {
		return "", fmt.Errorf("fetch the ClickHouse engine %s: %w; mend that, %s", r.npmSpec, err, alternatives)
	}
	return path, nil
}

// FindLibrary is [Library] without the fetch. It returns no path if the engine is yet to be fetched, and can be.
func FindLibrary() (string, error) {
	path, r, cache, err := locateLibrary()
	if path != "" || err != nil {
		return path, err
	}
	if _, err := os.Stat(r.pathIn(cache)); err == nil {
		return r.pathIn(cache), nil
	}
	if _, err := exec.LookPath("npm"); err != nil {
		return "", errors.New("the embedded ClickHouse is not in the cache, and npm is not there to fetch it; install npm, " + alternatives)
	}
	return "", nil
}

const alternatives = "set " + libraryVariable + " to a copy of libchdb.so, or use a ClickHouse server with --clickhouse"

// locateLibrary returns the file that the user has named, or else the release and where it is kept.
func locateLibrary() (named string, r release, cache string, err error) {
	if path := os.Getenv(libraryVariable); path != "" {
		if info, err := os.Stat(path); err != nil {
			return "", r, "", fmt.Errorf("%s: %w", libraryVariable, err)
		} else if info.IsDir() {
			return "", r, "", fmt.Errorf("%s: %s is a directory; name the libchdb.so file", libraryVariable, path)
		}
		named, err = filepath.Abs(path)
		return named, r, "", err
	}
	platform := runtime.GOOS + "/" + runtime.GOARCH
	r, ok := releases[platform]
	if !ok {
		return "", r, "", fmt.Errorf("the embedded ClickHouse has not been tested on %s; %s", platform, alternatives)
	}
	if cache, err = os.UserCacheDir(); err != nil {
		return "", r, "", fmt.Errorf("find a cache for the ClickHouse engine: %w; %s", err, alternatives)
	}
	return "", r, filepath.Join(cache, "tollbook"), nil
}

func (r release) pathIn(cache string) string {
	return filepath.Join(cache, "libchdb-"+r.sha256[:16]+".so")
}

// cached returns the release's library in cache. The file appears there only
// whole and checked, so its presence is all that a later start has to test.
func (r release) cached(ctx context.Context, cache string, progress io.Writer) (string, error) {
	path := r.pathIn(cache)
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := os.MkdirAll(cache, 0o700); err != nil {
		return "", err
	}
	lock := flock.New(path + ".lock")
	defer func() { _ = lock.Unlock() }()
	if ok, _ := lock.TryLock(); !ok { // the next call reports any error
		_, _ = fmt.Fprintln(progress, "Waiting for another tollbook to fetch the ClickHouse engine")
		if _, err := lock.TryLockContext(ctx, 100*time.Millisecond); err != nil {
			return "", err
		}
	}
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}

	scratch := path + ".partial" // a fixed name, so that a killed fetch is cleared by the next
	if err := errors.Join(os.RemoveAll(scratch), os.Mkdir(scratch, 0o700)); err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	_, _ = fmt.Fprintf(progress, "Fetching the ClickHouse engine (%s, once) into %s\n", humanize.Bytes(r.bytes), cache)
	defer showProgress(progress)()
	tarball, err := r.download(ctx, scratch)
	if err != nil {
		return "", err
	}
	unpacked := filepath.Join(scratch, "libchdb.so")
	if err := r.unpack(tarball, unpacked); err != nil {
		return "", err
	}
	return path, commitFile(unpacked, path)
}

// showProgress prints a dot a second until stopped: npm gives no byte count.
func showProgress(w io.Writer) (stop func()) {
	return loop.Start(func(ctx context.Context) {
		for loop.Pause(ctx, time.Second, nil) {
			_, _ = io.WriteString(w, ".")
		}
		_, _ = io.WriteString(w, "\n")
	})
}

// download goes through npm, which knows the user's registry, proxy and tokens.
func (r release) download(ctx context.Context, dir string) (tarball string, err error) {
	// A cache of its own keeps a second copy out of the user's npm cache.
	cmd := exec.CommandContext(ctx, "npm", "pack", "--ignore-scripts", "--loglevel=error", "--update-notifier=false",
		"--cache", filepath.Join(dir, "npm"), r.npmSpec)
	cmd.Dir = dir
	cmd.WaitDelay = time.Second
	var output lastLines
	cmd.Stderr = &output
	if err := cmd.Run(); errors.Is(err, exec.ErrNotFound) {
		return "", errors.New("npm is not installed (it comes with Node.js)")
	} else if err != nil {
		return "", fmt.Errorf("npm pack: %w: %s", err, output.String())
	}
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == ".tgz" {
			return filepath.Join(dir, entry.Name()), nil
		}
	}
	return "", errors.Join(errors.New("npm pack wrote no tarball"), err)
}

func (r release) unpack(tarball, library string) error {
	file, err := os.Open(tarball)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	hash := sha256.New()
	size, err := io.Copy(hash, file)
	if err != nil {
		return err
	}
	if sum := hex.EncodeToString(hash.Sum(nil)); sum != r.sha256 {
		return fmt.Errorf("the registry sent a tarball with SHA-256 %s, not %s", sum, r.sha256)
	}
	unzipped, err := gzip.NewReader(io.NewSectionReader(file, 0, size))
	if err != nil {
		return err
	}
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if err != nil {
			return fmt.Errorf("find libchdb.so in the tarball: %w", err)
		}
		if header.Name == "package/libchdb.so" {
			return createFile(library, archive)
		}
	}
}
