package embedded

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/tollbook/tollbook/internal/engines"
)

func TestBackupRoundTrip(t *testing.T) {
	dir := awkwardDir(t)
	lock, err := Lock(dir)
	must(t, err)
	defer func() { must(t, lock.Close()) }()
	server, conn := start(t, Options{Dir: dir})
	storeNumbers(t, conn)
	control, err := engines.OpenSQLite(filepath.Join(dir, ControlFile))
	must(t, err)
	defer func() { must(t, control.Close()) }()
	files := map[string]string{
		"spool/a.stream/0000000001.seg": "finished\x00\x00",
		"spool/a.stream/0000000002.seg": "live" + strings.Repeat("\x00", 200_000),
		"spool/a.stream/synced":         "mark",
		countersFile:                    "spent",
	}
	for name, content := range files {
		write(t, dir, name, content)
	}
	write(t, dir, TokenFile, "secret")
	write(t, dir, ServerFile, "{}")

	archive := filepath.Join(t.TempDir(), "books")
	source := Source{Dir: dir, Control: control, ClickHouse: server, Hold: func() func() {
		// The backup must have what was written as the hold began, and nothing from after it.
		_, err := control.Exec(`CREATE TABLE held (n BIGINT); INSERT INTO held VALUES (7)`)
		must(t, err)
		return func() { must(t, conn.Exec(t.Context(), "INSERT INTO kept VALUES (1)")) }
	}}
	must(t, Backup(t.Context(), archive, source))
	if holdsNumbers(conn) {
		t.Error("the hold was not released")
	}
	wantError(t, Backup(t.Context(), archive, source), "that file exists")
	wantError(t, Restore(t.Context(), archive, Options{Dir: dir}), "not empty")

	restored := awkwardDir(t)
	must(t, Restore(t.Context(), archive, Options{Dir: restored}))
	restoredLock, err := Lock(restored)
	must(t, err)
	defer func() { must(t, restoredLock.Close()) }()
	for name, want := range files {
		if got, err := os.ReadFile(filepath.Join(restored, name)); err != nil || string(got) != want {
			t.Errorf("%s has %d bytes, want %d; error %v", name, len(got), len(want), err)
		}
	}
	if exists(restored, TokenFile) || exists(restored, ServerFile) {
		t.Error("the token or the server's address was backed up")
	}
	if _, conn := start(t, Options{Dir: restored}); !holdsNumbers(conn) {
		t.Error("the warehouse differs")
	}
	restoredControl, err := engines.OpenSQLite(filepath.Join(restored, ControlFile))
	must(t, err)
	defer func() { must(t, restoredControl.Close()) }()
	var n int
	if must(t, restoredControl.QueryRow(`SELECT n FROM held`).Scan(&n)); n != 7 {
		t.Errorf("the control store holds %d", n)
	}
}

// archiveOf returns an archive of one entry, with a right checksum.
func archiveOf(t *testing.T, header tar.Header, content string) []byte {
	t.Helper()
	archive := bytes.NewBufferString(fmt.Sprintf(archiveHeading, archiveVersion))
	compressed, err := zstd.NewWriter(archive)
	must(t, err)
	files := tar.NewWriter(compressed)
	header.Size = int64(len(content))
	must(t, files.WriteHeader(&header))
	_, err = files.Write([]byte(content))
	must(t, err)
	must(t, files.Close())
	must(t, compressed.Close())
	sum := sha256.Sum256(archive.Bytes())
	return append(archive.Bytes(), sum[:]...)
}

func TestABadArchiveLeavesNothing(t *testing.T) {
	whole := archiveOf(t, tar.Header{Name: layoutFile}, "1\n")
	flipped := slices.Clone(whole)
	flipped[len(flipped)/2] ^= 1
	for name, c := range map[string]struct {
		archive []byte
		want    string
	}{
		"empty":         {nil, "not a file that tollbook backup wrote"},
		"cut short":     {whole[:len(whole)-1], "damaged"},
		"only a title":  {[]byte("tollbook backup 1\n"), "damaged"},
		"a flipped bit": {flipped, "damaged"},
		"newer format":  {[]byte("tollbook backup 2\n"), "upgrade tollbook"},
		"newer layout":  {archiveOf(t, tar.Header{Name: layoutFile}, "2\n"), "upgrade tollbook"},
		"escaping path": {archiveOf(t, tar.Header{Name: "spool/../../../../escaped"}, "x"), "no part of a backup"},
		"a link":        {archiveOf(t, tar.Header{Name: "spool", Typeflag: tar.TypeSymlink, Linkname: ".."}, ""), "no part of a backup"},
		"a token":       {archiveOf(t, tar.Header{Name: TokenFile}, "x"), "no part of a backup"},
		"no warehouse":  {whole, "copy the warehouse"},
	} {
		t.Run(name, func(t *testing.T) {
			parent := t.TempDir()
			write(t, parent, "archive", string(c.archive))
			wantError(t, Restore(t.Context(), filepath.Join(parent, "archive"), Options{Dir: filepath.Join(parent, "data")}), c.want)
			if left, _ := os.ReadDir(parent); len(left) != 1 {
				t.Errorf("left behind: %v", left)
			}
		})
	}
}

func TestACopyOfAFillingSegmentHasNoHole(t *testing.T) {
	const size = 4 << 20
	dir := t.TempDir()
	write(t, dir, "segment", string(make([]byte, size)))
	segment, err := os.OpenFile(filepath.Join(dir, "segment"), os.O_WRONLY, 0)
	must(t, err)
	filled := make(chan error, 1)
	go func() {
		for range size / 64 {
			_, _ = segment.Write(bytes.Repeat([]byte{1}, 64))
		}
		filled <- segment.Close()
	}()
	for done := false; !done; {
		done = len(filled) == 1
		stage := t.TempDir()
		must(t, copyWritten(dir, stage, "segment"))
		content, err := os.ReadFile(filepath.Join(stage, "segment"))
		must(t, err)
		if data := bytes.TrimRight(content, "\x00"); bytes.IndexByte(data, 0) >= 0 || done && len(data) != size {
			t.Fatalf("the copy has a zero at %d and data up to %d", bytes.IndexByte(data, 0), len(data))
		}
	}
	must(t, <-filled)
}
